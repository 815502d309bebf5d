"""Run each probe of a plan in its own process, under its deadline. Print each observation.

python -m smokehouse.probes SCRATCH
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import resource
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

from smokehouse.portable.model_files import (
    CONFIG,
    checksum,
    checksum_of_launched,
    description_in,
    weights_in,
)
from smokehouse.probes.cards import as_started
from smokehouse.run.protocol import (
    HEADER,
    MARKER,
    PLAN_FILE,
    Account,
    AssumedSystem,
    Known,
    Locked,
    Observation,
    Plan,
    Probe,
    Serving,
)
from smokehouse.virtual_gpu.build import CannotBuild, build_driver_without_card

from .isolation import isolate
from .stages import announce, tell_host
from .supervise import fresh_process, observation_of, start_probe, stopping
from .virtual_machine import VirtualMachine

_ALWAYS = dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE", "PYTHONFAULTHANDLER"), "1")
_SECONDS_TO_STOP = 3


def _cannot_tell(probe: Probe, text: str) -> Observation:
    return Observation(probe.name, "cannot-tell", Account(text), seconds=0, log="")


class Harness:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._machines: dict[tuple[str, int], VirtualMachine] = {}  # by target and cards

    @functools.cached_property
    def _driver(self) -> str:
        """Without one, a healthy server fails to load its extensions, and swallows the error."""
        build_driver_without_card(self._scratch / "driver")
        return str(self._scratch / "driver")

    def _environment(self, probe: Probe, known: Known) -> dict[str, str]:
        environment = {**os.environ, **_ALWAYS, "TMPDIR": str(self._scratch)}
        if probe.rung != "forward":
            environment["FLASHINFER_NO_DOWNLOAD"] = "1"
        if probe.rung in ("launch", "forward"):  # The image's own HOME and USER, as a server has.
            environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
            environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path.home() / "inductor"))
            if known.visible_cards:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(known.visible_cards)
            return environment
        environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(self._scratch))
        # Hides a real GPU, and keeps vLLM from swapping Triton for a placeholder.
        environment["CUDA_VISIBLE_DEVICES"] = ""
        if known.capability and not isinstance(probe.expect, (Locked, AssumedSystem)):
            paths = filter(None, (self._driver, environment.get("LD_LIBRARY_PATH")))
            environment |= {"LD_LIBRARY_PATH": ":".join(paths), "TRITON_LIBCUDA_PATH": self._driver}
        return environment | {"USER": "smokehouse"}

    def observe(self, probe: Probe, known: Known) -> Observation:
        contents = None
        if isinstance(probe.expect, Serving) and (model := probe.expect.model):
            try:  # Before the deadline starts, since a large model takes minutes.
                if model.needs_weights:
                    contents = checksum(Path(model.folder))
                else:
                    folder = Path(model.folder)
                    (folder / CONFIG).stat()  # A folder without one holds no model.
                    contents = checksum_of_launched(description_in(folder) | weights_in(folder))
            except OSError as error:
                needs = f"needs the model at {model.folder}, readable by any user"
                return _cannot_tell(probe, f"{needs} ({error.strerror}). {model.hint}")
        try:
            return replace(self._run(probe, known), model_checksum=contents)
        except CannotBuild as error:
            return _cannot_tell(probe, f"there is no virtual card here, since {error}.")

    def _run(self, probe: Probe, known: Known) -> Observation:
        environment = self._environment(probe, known)
        if probe.rung == "forward":
            environment = as_started(environment, probe, known)
        if probe.rung != "launch":
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            return observation_of(start_probe(probe, known, fresh_process(environment), folder))
        key = (known.target, probe.gpus)
        if key not in self._machines:
            self.close()
            announce(probe, known, "preparing the card")
            self._machines[key] = VirtualMachine(known, probe.gpus, environment, self._scratch)
        return self._machines[key].run(probe, known)

    def close(self) -> None:
        while self._machines:
            self._machines.popitem()[1].close()


class Run:
    def __init__(self, plan: Plan, scratch: Path, why_not_isolated: str | None) -> None:
        self._plan, self._scratch, self._why_not_isolated = plan, scratch, why_not_isolated
        self._targets = dict(plan.targets)

    def _answer(self, probe: Probe, harness: Harness) -> None:
        targets = self._targets
        waiting = [name for name, known in targets.items() if probe.is_wanted(known)]
        while waiting:
            seen = self._plan.answered.get((waiting[0], probe.name))
            seen = seen or harness.observe(probe, targets[waiting[0]])
            if stopping.is_set():  # It may have died of that, which says nothing of the stack.
                sys.exit()
            is_for_all = not seen.targets and probe.rung in ("import", "compile")
            answered = tuple(waiting if is_for_all else waiting[:1])
            waiting = waiting[len(answered) :]
            for name in answered:
                targets[name] = targets[name].after(seen.account.learned)
            machine = replace(seen.machine, why_not_isolated=self._why_not_isolated)
            seen = replace(seen, targets=answered, revision=probe.revision, machine=machine)
            tell_host(MARKER, asdict(seen))

    def _answer_each(self, take: Callable[[], Probe], harness: Harness) -> None:
        while True:
            try:
                probe = take()
            except IndexError:
                return
            self._answer(probe, harness)

    def _answer_from_both_ends(self, probes: deque[Probe], harness: Harness) -> None:
        """Neighbours need the same modules compiled, so one would only wait for the other."""
        with contextlib.closing(Harness(self._scratch)) as second:
            work = functools.partial(self._answer_each, probes.pop, second)
            thread = threading.Thread(target=work, daemon=True)
            thread.start()
            try:
                self._answer_each(probes.popleft, harness)
                thread.join()
            except BaseException:
                stopping.set()
                thread.join(_SECONDS_TO_STOP)
                raise

    def answer_all(self) -> None:
        has_a_spare_core = all(known.has_a_spare_core for known in self._targets.values())
        with contextlib.closing(Harness(self._scratch)) as harness:
            for may_overlap, probes in groupby(self._plan.probes, lambda each: each.may_overlap):
                if may_overlap and has_a_spare_core:
                    self._answer_from_both_ends(deque(probes), harness)
                else:
                    for probe in probes:
                        self._answer(probe, harness)


def main(scratch: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A hang is ended with SIGABRT.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    plan: Plan = pickle.loads(Path(PLAN_FILE).read_bytes())
    if plan.header:
        print(HEADER + plan.header, flush=True)
    if plan.ends_at:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("The time of the run was up."))
        signal.setitimer(signal.ITIMER_REAL, max(plan.ends_at - time.time(), 1e-6))
    why_not_isolated = isolate(plan.isolation) if plan.isolation else None
    # Left alone, ninja starts more compilers than memory may hold.
    os.environ.setdefault("MAX_JOBS", str(plan.compile_jobs))
    os.environ.update(plan.variables)
    Run(plan, Path(scratch), why_not_isolated).answer_all()


if __name__ == "__main__":
    main(*sys.argv[1:])
