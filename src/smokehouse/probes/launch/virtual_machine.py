"""A machine with one target's virtual card, on which that target's launch probes run."""

from __future__ import annotations

import functools
import importlib.util
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from ...virtual_gpu import log as card_log
from ...virtual_gpu.build import CannotBuild, build_card, libraries_to_replace, with_card
from ..machine import has_nvcc
from ..outcome import DOING
from ..start import as_started
from ..supervise import Starter, fresh_process, run_probe
from ..watch import Process
from .verdict import with_card_log
from .warm import WarmParent


class VirtualMachine:
    def __init__(self, found: dict[str, Any], environment: dict[str, str], scratch: Path) -> None:
        """Raises CannotBuild."""
        torch = importlib.util.find_spec("torch")  # NVIDIA's wheels lie beside it.
        packages = Path(sysconfig.get_path("platlib"))
        if torch and torch.origin:
            packages = Path(torch.origin).parents[1]
        _check_fitness(found, packages)
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        card = found["card"] | {"count": found.get("gpus", 1)}
        build_card(card, packages, self._folder / "card")
        self._environment = with_card(environment, self._folder / "card")
        self._warm: WarmParent | None = None

    def run(self, probe: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        variables = {card_log.VARIABLE: str(folder / "card"), DOING: str(folder / "doing")}
        environment = as_started(self._environment, job["expect"])
        start: Starter
        if warm := self._warm_parent(probe, environment):
            # What the imports printed, and asked of the card, belongs to each probe.
            shutil.copytree(self._folder / "warm", folder, dirs_exist_ok=True)
            start = functools.partial(_fork, warm, variables)
        else:
            card_log.start_log(folder / "card")
            start = fresh_process(environment | variables)
        result = run_probe(job, probe["deadline"], start, folder)
        return with_card_log(result, card_log.read_log(folder / "card"), job["expect"])

    def _warm_parent(self, probe: dict[str, Any], environment: dict[str, str]) -> WarmParent | None:
        """None if an import fails or hangs: each probe then meets that fault by itself."""
        if not probe.get("preload") or probe["expect"].get("entrypoint"):
            return None
        if not self._warm:
            folder = self._folder / "warm"
            folder.mkdir()
            card_log.start_log(folder / "card")
            environment = environment | {card_log.VARIABLE: str(folder / "card")}
            self._warm = WarmParent(probe["preload"], environment, folder / "log")
            if not self._warm.becomes_ready(probe["deadline"]):
                self._warm.close()
        return self._warm if self._warm.is_alive else None

    def close(self) -> None:
        if self._warm:
            self._warm.close()


def _fork(warm: WarmParent, variables: dict[str, str], folder: Path) -> Process:
    return warm.fork(folder, variables)


def _check_fitness(found: dict[str, Any], packages: Path) -> None:
    if not found["card"]:
        raise CannotBuild(f"no card of {found['target']} is described, or no driver is known")
    if not any(name.startswith("libcudart") for name in libraries_to_replace(packages)):
        raise CannotBuild("no wheel of the stack has a CUDA runtime for it to replace")
    if found["on_host"] and "toolchain" not in found:
        raise CannotBuild("this machine's compilers did not pass the `toolchain` check")
    if found["on_host"] and has_nvcc() and not found["has_toolkit"]:
        raise CannotBuild("this machine's own nvcc cannot be hidden, and the stack has none")
