"""Run the probes in a fresh virtual environment. It proves the wheels, and nothing of the image."""

import json
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from smokehouse.engines.vllm.start import entrypoint_texts, start_settings
from smokehouse.errors import Broken, Unavailable, tail
from smokehouse.files import link_or_copy, scratch_folder, write_text
from smokehouse.image import contents
from smokehouse.image.context import SCRIPTS, install_argument
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.smoke.answers import launch_plans
from smokehouse.smoke.plan import ARBITRARY_UID, ARGUMENTS, Plan, part_of, probe_files
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch_all, stored_path
from smokehouse.wheels.wheel import Wheel


@dataclass(frozen=True)
class Venv:
    stack: Stack
    work: Path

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
        return {
            "PATH": f"{self.python.parent}:{toolkit}/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "CUDA_HOME": str(toolkit),
            "HOME": home,
            "XDG_CACHE_HOME": home,
            "USER": "smokehouse",
            **self.stack.env,
        }


@contextmanager
def installed(
    stack: Stack, lock: Lock, built: Wheel | None, catalog: Catalog, progress: Progress
) -> Iterator[Venv]:
    """The lock's wheels, with the entrypoint and the CUDA toolkit that an image would have."""
    _check_machine(lock)
    with scratch_folder() as work:
        venv = Venv(stack, work)
        _create(work / "venv", lock)
        wheels = [wheel for layer in contents.built_layers(lock, built) for wheel in layer]
        fetch_all(wheels, catalog, progress)
        with progress.step(f"Installing {lock.stack} into a virtual environment"):
            _install(venv.python, wheels, work / "wheels")
        (work / "home").mkdir()
        settings = {"start.json": json.dumps(start_settings(stack, lock))}
        for name, text in (entrypoint_texts(lock) | settings).items():
            write_text(work / "start" / name, text)
        if toolkit := contents.toolkit(lock):
            _assemble_toolkit(venv, toolkit)
        yield venv


def _assemble_toolkit(venv: Venv, toolkit: contents.Toolkit) -> None:
    """By the image's own script. It takes gcc, whose absence the `toolchain` check reports."""
    script = (SCRIPTS / "cuda-home.sh").read_text("utf-8").replace("/opt/cuda", '"$CUDA_HOME"')
    folder = venv.work / "venv" / Path(toolkit.folder).relative_to(contents.PREFIX)
    command = ["sh", "-c", script, "cuda-home.sh", str(folder), *toolkit.libraries]
    variables = venv.variables | {"CUDA_HOME": str(venv.work / "cuda")}
    subprocess.run(command, env=variables, capture_output=True)


def run_in_venv(venv: Venv, plan: Plan, progress: Progress) -> str:
    plan = plan | {"isolate_as": ARBITRARY_UID}
    with progress.step(f"Probing {venv.stack.name}"):
        output = _run(venv, part_of(plan, ("import", "compile"), plan["targets"]))
    for target, own in launch_plans(plan, output).items():
        with progress.step(f"Launching {venv.stack.name} on a virtual {target}"):
            output += _run(venv, own)
    return output


def _run(venv: Venv, plan: Plan) -> str:
    # A server keeps sockets in the scratch folder, and a socket's path may have only 107 bytes.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, content in probe_files(plan).items():
            (venv.work / "probes" / name).parent.mkdir(parents=True, exist_ok=True)
            (venv.work / "probes" / name).write_bytes(content)
        with subprocess.Popen(
            [venv.python, *ARGUMENTS, scratch],
            cwd=venv.work / "probes",
            env=venv.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as supervisor:
            try:
                return supervisor.communicate()[0].decode(errors="replace")
            finally:
                supervisor.terminate()  # It ends its probe before it goes.


def _check_machine(lock: Lock) -> None:
    fix = "start a Docker engine, or set DOCKER_HOST to one."
    library, version = platform.libc_ver()
    if (platform.system(), platform.machine(), library) != ("Linux", "x86_64", "glibc"):
        raise Unavailable("without an engine, the probes need x86-64 Linux with glibc.", fix)
    for wheel in lock.packages:
        minors = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", wheel.file)]
        if min(minors, default=0) > int(version.split(".")[1]):
            raise Unavailable(f"this machine's glibc {version} is too old for {wheel.file}.", fix)


def _create(folder: Path, lock: Lock) -> None:
    command = [
        find_uv_bin(),
        "venv",
        "--no-project",
        "--no-config",
        f"--python=cpython{lock.python}",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "UV_VENV_SEED"}
    done = subprocess.run([*command, folder], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(
            f"uv can neither find nor get Python {lock.python}:\n{tail(done.stderr, 5)}",
            f"put python{lock.python} on PATH, or start a Docker engine.",
        )


def _install(python: Path, wheels: list[Wheel], folder: Path) -> None:
    for wheel in wheels:
        link_or_copy(stored_path(wheel), folder / wheel.file)
    script = [python, "-E", "-s", "-B", SCRIPTS / "install_wheels.py", "--no-bytecode"]
    script += ["--uv", find_uv_bin(), folder, *map(install_argument, wheels)]
    done = subprocess.run(list(map(str, script)), capture_output=True, text=True)
    if done.returncode:
        message = f"the lock does not install:\n{tail(done.stderr)}"
        if "No space left" in done.stderr:
            raise Unavailable(message, "free some disk, or move SMOKEHOUSE_CACHE to another.")
        raise Broken(message, "pin another build of the wheel that is named.")
