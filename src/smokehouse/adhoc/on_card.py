"""Any program on virtual cards, on this machine and with the user's own variables."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from smokehouse.errors import BadInput, Unavailable, tail
from smokehouse.files import scratch_folder
from smokehouse.hardware import cuda
from smokehouse.hardware.targets import Target
from smokehouse.progress import Progress
from smokehouse.run.plan import driver_for
from smokehouse.run.runners import compiled_entry
from smokehouse.run.runners.host import kept, require_environment
from smokehouse.virtual_gpu import log as card_log
from smokehouse.virtual_gpu.build import CannotBuild, libraries_to_replace, with_card
from smokehouse.virtual_gpu.cards import CARDS, describe
from smokehouse.virtual_gpu.description import Card
from smokehouse.virtual_gpu.kept import kept_card

# NVIDIA's wheels lie beside torch.
_FIND_PACKAGES = """
import importlib.util, os, sysconfig
found = importlib.util.find_spec("torch") or importlib.util.find_spec("triton")
print(os.path.dirname(os.path.dirname(found.origin)) if found else sysconfig.get_path("platlib"))
"""


@dataclass(frozen=True)
class Ran:
    status: int  # as a shell gives it
    card: Card
    log: card_log.Log


def _variables(environment: Path | None) -> dict[str, str]:
    if not environment:
        return dict(os.environ)
    folder = environment.expanduser().absolute()
    require_environment(folder)
    path = os.pathsep.join((str(folder / "bin"), os.environ.get("PATH", os.defpath)))
    return os.environ | {"PATH": path, "VIRTUAL_ENV": str(folder)}


def _packages_for(program: str, variables: dict[str, str]) -> Path:
    """Those of the Python that the program is, or that lies beside it, or else of that on PATH."""
    path, beside = variables.get("PATH", os.defpath), Path(program).parent
    is_in_an_environment = (beside.parent / "pyvenv.cfg").exists()
    python = shutil.which("python3", path=beside if is_in_an_environment else path)
    if Path(program).name.startswith("python"):
        python = program
    command = [python or sys.executable, "-c", _FIND_PACKAGES]
    done = subprocess.run(command, env=variables, cwd="/", capture_output=True, errors="replace")
    if done.returncode:
        raise Unavailable(
            f"{command[0]} does not run:\n{tail(done.stderr, 5)}", "name a working --env."
        )
    return Path(done.stdout.splitlines()[-1])


def _oldest_driver(packages: Path, product: str) -> str:
    libraries = libraries_to_replace(packages)
    majors = [int(name.split(".")[2]) for name in libraries if name.startswith("libcudart")]
    of_the_card = cuda.driver_for_capability(Target(CARDS[product]["target"]).capability)
    return str(driver_for(of_the_card, max(majors, default=12)))


def _built(card: Card, packages: Path, progress: Progress) -> Path:
    cache, title = kept(compiled_entry(packages, None)), f"Building a virtual {card.name}"
    try:
        return kept_card(card, packages, cache, lambda: progress.step(title))
    except CannotBuild as error:
        raise Unavailable(
            f"there is no virtual card here, since {error}.", "supply that."
        ) from None


def _wait_for(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait()
    except KeyboardInterrupt:  # which is also how a SIGTERM arrives
        process.terminate()
        process.wait()
        raise


def run_on_card(
    command: Sequence[str],
    product: str,
    driver: str | None,
    gpus: int,
    environment: Path | None,
    output: TextIO | None,
    progress: Progress,
) -> Ran:
    variables = _variables(environment)
    if not (program := shutil.which(command[0], path=variables.get("PATH"))):
        raise BadInput(f"there is no program {command[0]}.", "correct it, or name its --env.")
    packages = _packages_for(os.path.abspath(program), variables)  # noqa: PTH100 - keeps links
    card = describe(product, driver or _oldest_driver(packages, product), gpus)
    with scratch_folder() as scratch:
        variables = with_card(variables, _built(card, packages, progress))
        card_log.start_log(scratch / "log")
        variables[card_log.VARIABLE] = str(scratch / "log")
        status = _wait_for(subprocess.Popen(command, env=variables, stdout=output))
        return Ran(128 - status if status < 0 else status, card, card_log.read_log(scratch / "log"))
