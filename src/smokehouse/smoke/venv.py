"""Run the probes in a fresh virtual environment. It proves the wheels, and nothing of the image."""

import os
import platform
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from smokehouse.errors import Broken, Unavailable, tail
from smokehouse.files import link_or_copy, scratch_folder
from smokehouse.image.contents import built_layers
from smokehouse.image.context import SCRIPTS, install_argument
from smokehouse.lock.lockfile import Lock
from smokehouse.progress import Progress
from smokehouse.smoke.plan import ARGUMENTS, Plan, probe_files
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch_all, stored_path
from smokehouse.wheels.wheel import Wheel


def run_in_venv(
    lock: Lock,
    built: Wheel | None,
    env: Mapping[str, str],
    catalog: Catalog,
    plan: Plan,
    progress: Progress,
) -> str:
    _check_machine(lock)
    with scratch_folder() as work:
        python = _create(work / "venv", lock)
        wheels = [wheel for layer in built_layers(lock, built) for wheel in layer]
        fetch_all(wheels, catalog, progress)
        with progress.step(f"Installing {lock.stack} into a virtual environment"):
            _install(python, wheels, work / "wheels")
        for name, content in probe_files(plan).items():
            (work / "probes" / name).parent.mkdir(parents=True, exist_ok=True)
            (work / "probes" / name).write_bytes(content)
        (work / "scratch").mkdir()
        # The host's PYTHONPATH, library paths and CUDA toolkit could make a broken stack pass.
        environment = {"PATH": f"{python.parent}:/usr/bin:/bin", "LANG": "C.UTF-8"}
        environment |= {"CUDA_HOME": str(work / "no-toolkit"), **env}
        with (
            progress.step(f"Probing {lock.stack}"),
            subprocess.Popen(
                [python, *ARGUMENTS, work / "scratch"],
                cwd=work / "probes",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as supervisor,
        ):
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


def _create(folder: Path, lock: Lock) -> Path:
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
    return folder / "bin/python"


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
