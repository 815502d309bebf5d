"""Virtual environments on this machine, and running the probes in one."""

import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from smokehouse.errors import DISK_IS_FULL, Broken, SmokehouseError, Unavailable, tail
from smokehouse.files import scratch_folder
from smokehouse.image.context import SCRIPTS
from smokehouse.smoke.plan import ARGUMENTS, Plan
from smokehouse.smoke.shipping import probe_files
from smokehouse.watchdog import if_killed
from smokehouse.wheels.wheel import Download

SYSTEM_PATH = "/usr/bin:/bin"


def check_machine(wheels: Iterable[Download], fix: str) -> None:
    library, version = platform.libc_ver()
    if (platform.system(), platform.machine(), library) != ("Linux", "x86_64", "glibc"):
        raise Unavailable("without an engine, the probes need x86-64 Linux with glibc.", fix)
    for wheel in wheels:
        minors = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", wheel.file)]
        if min(minors, default=0) > int(version.split(".")[1]):
            raise Unavailable(f"this machine's glibc {version} is too old for {wheel.file}.", fix)


def create_venv(folder: Path, python: str) -> None:
    command = [find_uv_bin(), "venv", "--no-project", "--no-config", f"--python=cpython{python}"]
    environment = {name: value for name, value in os.environ.items() if name != "UV_VENV_SEED"}
    # pyenv puts only its selected version on the PATH.
    pyenv = Path(environment.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [environment.get("PATH", ""), *map(str, pyenv.glob(f"versions/{python}.*/bin"))]
    environment["PATH"] = os.pathsep.join(folders)
    done = subprocess.run([*command, folder], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(
            f"uv can neither find nor get Python {python}:\n{tail(done.stderr, 5)}",
            f"put python{python} on PATH.",
        )


def failure_to_install(subject: str, output: str) -> SmokehouseError:
    message = f"{subject} does not install:\n{tail(output)}"
    if "No space left" in output:
        return Unavailable(message, DISK_IS_FULL)
    return Broken(message, "pin another build of the wheel that is named.")


def assemble_toolkit(home: Path, wheels_folder: Path, libraries: Sequence[str]) -> None:
    """By the image's own script. It takes gcc, whose absence the probes report."""
    script = (SCRIPTS / "cuda-home.sh").read_text("utf-8").replace("/opt/cuda", '"$CUDA_HOME"')
    command = ["sh", "-c", script, "cuda-home.sh", str(wheels_folder), *libraries]
    subprocess.run(command, env={"PATH": SYSTEM_PATH, "CUDA_HOME": str(home)}, capture_output=True)


def run_probes(python: Path, variables: Mapping[str, str], plan: Plan) -> str:
    """They get `variables`, and none of this process's."""
    # A server keeps sockets in the scratch folder, and a socket's path may have only 107 bytes.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        scratch_folder() as work,
        if_killed("rm", "-rf", scratch, work) as until_it_ends,
    ):
        for name, content in probe_files(plan).items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(content)
        with (
            subprocess.Popen(
                [python, *ARGUMENTS, scratch],
                cwd=work,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[until_it_ends],
                start_new_session=True,  # It must outlive a kill, to end its probe.
            ) as supervisor,
            if_killed("sh", "-c", f"kill {supervisor.pid}"),
        ):
            try:
                return supervisor.communicate()[0].decode(errors="replace")
            finally:
                supervisor.terminate()
                supervisor.wait()
