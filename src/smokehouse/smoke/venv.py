"""Run the probes in a fresh virtual environment. It proves the wheels, and nothing of the image."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from smokehouse.engines.vllm.start import entrypoint_texts, start_settings
from smokehouse.files import link_or_copy, write_text
from smokehouse.hardware import compat
from smokehouse.image import contents
from smokehouse.image.conda_parts import unpacked_parts
from smokehouse.image.context import SCRIPTS, install_argument, patching_texts
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.smoke.answers import launch_plans
from smokehouse.smoke.host import (
    SYSTEM_PATH,
    assemble_toolkit,
    check_machine,
    create_venv,
    failure_to_install,
    run_probes,
)
from smokehouse.smoke.plan import ARBITRARY_UID, Plan, part_of
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch_all, stored_path
from smokehouse.wheels.wheel import Wheel


@dataclass(frozen=True)
class Venv:
    stack: Stack
    work: Path
    toolkit: contents.Toolkit | None

    @property
    def compat_folder(self) -> str:
        return str(self.work / Path(compat.FOLDER).relative_to("/"))

    @property
    def python(self) -> Path:
        return self.work / "venv/bin/python"

    @property
    def entrypoint(self) -> list[str]:
        _, *options, script = contents.ENTRYPOINT
        return [str(self.python), *options, str(self.work / "start" / Path(script).name)]

    @property
    def variables(self) -> dict[str, str]:
        """The host's PYTHONPATH, library paths and CUDA toolkit could make a broken stack pass."""
        home, toolkit = str(self.work / "home"), self.work / "cuda"
        includes = self.toolkit.includes if self.toolkit else []
        return {
            **({"CPATH": ":".join(includes)} if includes else {}),
            "PATH": f"{self.python.parent}:{toolkit}/bin:{SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "CUDA_HOME": str(toolkit),
            "HOME": home,
            "XDG_CACHE_HOME": home,
            "USER": "smokehouse",
            **self.stack.env,
        }


class Installer:
    """One environment, changed from lock to lock. So what its compilers made stays good."""

    def __init__(self, work: Path) -> None:
        self._work = work
        self._wheels: list[Wheel] = []

    def install(
        self, stack: Stack, lock: Lock, built: Wheel | None, catalog: Catalog, progress: Progress
    ) -> Venv:
        """The lock's wheels, with the entrypoint and the CUDA toolkit that an image would have."""
        check_machine(lock.packages, "start a Docker engine, or set DOCKER_HOST to one.")
        work = self._work
        venv = Venv(stack, work, contents.toolkit(lock, f"{work}/venv", f"{work}/opt"))
        wheels = [wheel for layer in contents.built_layers(lock, built) for wheel in layer]
        kept, self._wheels = self._wheels, []  # in case this fails halfway
        if kept:
            _uninstall(venv.python, [wheel for wheel in kept if wheel not in wheels])
        else:
            shutil.rmtree(work / "venv", ignore_errors=True)
            create_venv(work / "venv", lock.python)
        new = [wheel for wheel in wheels if wheel not in kept]
        fetch_all(new, catalog, progress)
        with progress.step(f"Installing {lock.stack} into a virtual environment"):
            _install(venv.python, new, work / "wheels")
            if patched := tuple(wheel for wheel in new if wheel.patched):
                _patch(
                    venv.python, lock.model_copy(update={"packages": patched}), work / "patching"
                )
        self._wheels = wheels
        (work / "home").mkdir(exist_ok=True)
        settings = {"start.json": json.dumps(start_settings(stack, lock, venv.compat_folder))}
        for name, text in (entrypoint_texts(lock) | settings).items():
            write_text(work / "start" / name, text)
        for part in ("compat", "toolkit"):
            if lock.conda_part(part) and not (work / "opt" / part).exists():
                shutil.copytree(unpacked_parts(lock, catalog) / part, work / "opt" / part, True)
        if venv.toolkit and not (kept and (work / "cuda").exists()):
            shutil.rmtree(work / "cuda", ignore_errors=True)
            assemble_toolkit(work / "cuda", Path(venv.toolkit.folder), venv.toolkit.libraries)
        return venv


def run_in_venv(venv: Venv, plan: Plan, progress: Progress) -> str:
    plan = plan | {"isolate": {"uid": ARBITRARY_UID, "hides_toolkit": True}}
    with progress.step(f"Probing {venv.stack.name}"):
        first = part_of(plan, ("import", "compile"), plan["targets"])
        output = run_probes(venv.python, venv.variables, first)
    for target, own in launch_plans(plan, output).items():
        with progress.step(f"Launching {venv.stack.name} on a virtual {target}"):
            output += run_probes(venv.python, venv.variables, own)
    return output


def _uninstall(python: Path, wheels: list[Wheel]) -> None:
    if wheels:
        command = [find_uv_bin(), "pip", "uninstall", "--no-config", f"--python={python}"]
        subprocess.run([*command, *(w.name for w in wheels)], capture_output=True, check=True)


def _install(python: Path, wheels: list[Wheel], folder: Path) -> None:
    if not wheels:
        return
    for wheel in wheels:
        link_or_copy(stored_path(wheel), folder / wheel.file)
    arguments = ["--uv", find_uv_bin(), folder, *map(install_argument, wheels)]
    _run_script("the lock", python, SCRIPTS / "install_wheels.py", *arguments)


def _patch(python: Path, lock: Lock, folder: Path) -> None:
    for name, text in (patching_texts() | {"lock.json": lock.to_json()}).items():
        write_text(folder / name, text)
    _run_script("a patch", python, folder / "apply_patches.py", folder / "lock.json")


def _run_script(subject: str, python: Path, script: Path, *arguments: object) -> None:
    command = [python, "-E", "-s", "-B", script, "--no-bytecode", *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise failure_to_install(subject, done.stderr)
