"""A machine with one target's virtual card, on which that target's launch probes run."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import re
import shutil
import sysconfig
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from smokehouse.portable.machine import has_nvcc
from smokehouse.portable.paths import in_wheel
from smokehouse.probes.cards import as_started
from smokehouse.probes.early_sequel import EarlySequel
from smokehouse.probes.stages import announce
from smokehouse.probes.supervise import (
    Running,
    Starter,
    end_if_running,
    fresh_process,
    observation_of,
    start_probe,
)
from smokehouse.probes.warm import WarmParent
from smokehouse.run.protocol import USUAL_PAGE, Known, Observation, Probe, Startup
from smokehouse.virtual_gpu import log as card_log
from smokehouse.virtual_gpu.build import CannotBuild, libraries_to_replace, with_card
from smokehouse.virtual_gpu.kept import kept_card
from smokehouse.virtual_gpu.lazy import with_lazy_nvcc


def _shared_cache(environment: dict[str, str]) -> Path:
    """Where FlashInfer keeps what it compiles. That does not depend on a card's answers."""
    cache = Path(environment.get("FLASHINFER_WORKSPACE_BASE") or Path.home())
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def _nvcc_of_flashinfer(environment: dict[str, str]) -> str | None:
    in_home = f"{environment.get('CUDA_HOME')}/bin/nvcc"
    places = (environment.get("FLASHINFER_NVCC") or in_home, "nvcc", "/usr/local/cuda/bin/nvcc")
    return next(filter(None, map(shutil.which, places)), None)


def _may_be_of_a_cut_warm_up(seen: Observation) -> bool:
    """A kernel's fault proves nothing after work that the card left out."""
    if not (seen.card and seen.card.was_cut):
        return False
    return any(refusal.rule == card_log.FAULT for refusal in seen.card.refusals)


class VirtualMachine:
    def __init__(self, known: Known, gpus: int, environment: dict[str, str], scratch: Path) -> None:
        """Raises CannotBuild."""
        torch = importlib.util.find_spec("torch")  # NVIDIA's wheels lie beside it.
        packages = Path(sysconfig.get_path("platlib"))
        if torch and torch.origin:
            packages = Path(torch.origin).parents[1]
        if not known.card:
            raise CannotBuild(f"no card of {known.target} is described, or no driver is known")
        if not any(name.startswith("libcudart") for name in libraries_to_replace(packages)):
            raise CannotBuild("no wheel of the stack has a CUDA runtime for it to replace")
        if known.on_host and not (known.has_toolkit or known.borrows_toolkit) and has_nvcc():
            raise CannotBuild("this machine's own nvcc cannot be hidden, and the stack has none")
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._card, cache = replace(known.card, count=gpus), _shared_cache(environment)
        if not known.compiles_whole and (nvcc := _nvcc_of_flashinfer(environment)):
            environment = with_lazy_nvcc(environment, nvcc, cache)
        self._environment = with_card(environment, kept_card(self._card, packages, cache))
        self._packages = packages
        self._warm: WarmParent | None = None

    def run(self, probe: Probe, known: Known) -> Observation:
        if not (sequel := probe.sequel):
            return self._await_a_sure_answer(self._start(probe, known))

        def start_sequel(page_size: int) -> Running:
            return self._start(sequel, replace(known, page_size=page_size))

        started, first = time.monotonic(), self._start(probe, known)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(end_if_running, first)
            early = None
            if probe.page_hints and known.has_a_spare_core and probe.gpus == 1:
                log = first.folder / "log"
                early = EarlySequel(start_sequel, probe.page_hints, self._packages, log)
                cleanup.callback(early.close)
            seen = self._await_a_sure_answer(first)
            if seen.ending != "finished":
                return seen
            page_size = (seen.account.startup or Startup()).page_size or USUAL_PAGE
            second = self._await(early.with_page(page_size) if early else start_sequel(page_size))
        seconds = round(time.monotonic() - started, 2)
        both = f"{seen.log}\n--- {sequel.name} ---\n{second.log}"
        return replace(seen, seconds=seconds, log=both, sequel=replace(second, log=None))

    def _await_a_sure_answer(self, running: Running) -> Observation:
        seen = self._await(running)
        if _may_be_of_a_cut_warm_up(seen):
            uncut = replace(running.known, cuts_warm_up=False)
            return self._await(self._start(running.probe, uncut))
        return seen

    def _start(self, probe: Probe, known: Known) -> Running:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        variables = {card_log.VARIABLE: str(folder / "card")}
        environment = as_started(self._environment, probe, known)
        start: Starter
        if warm := self._warm_parent(probe, known, environment):
            # What the imports printed, and asked of the card, belongs to each probe.
            shutil.copytree(self._folder / "warm", folder, dirs_exist_ok=True)
            start = functools.partial(warm.fork, variables=variables)
        else:
            card_log.start_log(folder / "card")
            start = fresh_process(environment | variables)
        known = replace(known, card=self._card, on_virtual_card=True)
        return start_probe(probe, known, start, folder)

    def _await(self, running: Running) -> Observation:
        seen, log = observation_of(running), card_log.read_log(running.folder / "card")
        wheels = {}
        for library in {each.library for each in (*log.kernels, *(r.kernel for r in log.refusals))}:
            if wheel := _wheels_by_library().get(in_wheel(str(Path(library).resolve()))):
                wheels[library] = wheel
        return replace(seen, card=log, wheels=wheels)

    def _warm_parent(
        self, probe: Probe, known: Known, environment: dict[str, str]
    ) -> WarmParent | None:
        """None if an import fails or hangs: each probe then meets that fault by itself."""
        if not probe.preload:
            return None
        if not self._warm:
            announce(probe, known, "importing the stack")
            folder = self._folder / "warm"
            folder.mkdir()
            card_log.start_log(folder / "card")
            environment = environment | {card_log.VARIABLE: str(folder / "card")}
            self._warm = WarmParent(list(probe.preload), environment, folder / "log")
            if not self._warm.becomes_ready(probe.deadline):
                self._warm.close()
        return self._warm if self._warm.is_alive else None

    def close(self) -> None:
        if self._warm:
            self._warm.close()


@functools.cache
def _wheels_by_library() -> dict[str, str]:
    wheels = {}
    for distribution in importlib.metadata.distributions():
        record = distribution.read_text("RECORD") or ""
        for file in re.findall(r"(?m)^([^,\n]+\.so[\d.]*),", record):
            wheels[file] = distribution.metadata["Name"]
    return wheels
