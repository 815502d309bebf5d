"""The canary tries one set of wheels after another, to find the versions that break a stack."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import Broken, Unavailable, first_few
from smokehouse.hardware.targets import Target
from smokehouse.image.context import context_of
from smokehouse.image.request import Options
from smokehouse.image.sdist_builder import ContainerSdistBuilder
from smokehouse.lock.culprits import Versions, releases_between
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.update import Upgrade, updated_lock
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.results.cells import Cell, Check, rungs_up_to
from smokehouse.run.plan import CARD
from smokehouse.run.protocol import Probe, Serving
from smokehouse.smoke.stack_test import StackTest
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources

_GROUNDWORK = ("selector", "toolchain", CARD.name)  # what other probes need


class Fault(NamedTuple):
    target: Target
    check: Check


def _wheels(lock: Lock) -> frozenset[str]:
    return frozenset(entry.sha256 for entry in lock.packages)


class Trials:
    def __init__(
        self, stack: Stack, folder: Path, sources: Sources, options: Options, progress: Progress
    ) -> None:
        self._stack, self._progress = stack, progress
        self._catalog = Catalog(stack, sources)
        self._sdist_builder = ContainerSdistBuilder(options, progress)
        # One folder for every trial, so that what FlashInfer has compiled there stays good.
        self._test = StackTest(None, sources, options, progress, folder=folder / "env")

    def resolve(self) -> Lock:
        return updated_lock(self._stack, self._catalog, None, Upgrade(), self._sdist_builder)

    def _test_for(self, lock: Lock) -> StackTest:
        """A source build takes an engine. Anything else is quicker in a virtual environment."""
        if not lock.source:
            return self._test
        context_of(self._stack, lock).write()
        return replace(self._test, engine=Engine())

    def run(self, lock: Lock) -> list[Cell]:
        """Every target to the import rung, and the first to a server on a virtual card."""

        def is_wanted(probe: Probe) -> bool:
            serves = isinstance(probe.expect, Serving)
            return probe.rung == "import" or probe.name in _GROUNDWORK or serves

        first, *others = self._stack.targets
        test = replace(self._test_for(lock), is_wanted=is_wanted, rungs=rungs_up_to("launch"))
        cells = test.run(self._stack, lock, [first])
        if others:
            cells += replace(test, rungs=rungs_up_to("import")).run(self._stack, lock, others)
        return cells

    @staticmethod
    def first_fault(cells: list[Cell]) -> Fault:
        """The lowest, which is the quickest to try again."""
        faults = [
            Fault(Target(cell.target), check)
            for cell in cells
            for check in cell.checks
            if check.outcome == "fail"
        ]
        return min(faults, key=lambda fault: len(rungs_up_to(fault.check.rung)))

    def releases_between(self, old: Lock, new: Lock) -> dict[str, list[str]]:
        return releases_between(old.versions, new.versions, self._stack, self._catalog)

    def resolve_from(self, old: Lock, new: Lock, versions: Versions) -> Lock | None:
        """The old lock with those versions pinned, so that the rest moves only where it must."""
        pins = (Pin(name, f"=={version}") for name, version in versions.items())
        pinned = replace(self._stack, pins=(*self._stack.pins, *pins))
        start = new.model_copy(update={"packages": old.packages})
        try:
            return updated_lock(pinned, self._catalog, start, Upgrade(), self._sdist_builder)
        except Broken:
            return None

    def shows(self, lock: Lock, fault: Fault) -> bool:
        target, check = fault
        if check.rung == "audit" and not lock.source:
            report = audit_image(self._stack, lock, None, [target], self._catalog, self._progress)
            if report.verdict == "unknown":
                raise Unavailable("the audit of a trial is not conclusive.", "try again.")
            return report.verdict == "broken"
        test = replace(
            self._test_for(lock),
            rungs=rungs_up_to(check.rung),
            is_wanted=lambda probe: probe.name in (check.name, *_GROUNDWORK),
        )
        (cell,) = test.run(self._stack, lock, [target])
        if (outcome := cell.rungs[check.rung]) == "not-run":
            causes = (each.detail for each in cell.checks if each.outcome != "pass")
            raise Unavailable(f"{check.name} did not run: {next(causes)}", "try again.")
        return outcome == "fail"


class Search:
    """The trials between two locks, for one fault."""

    def __init__(
        self, trials: Trials, old: Lock, new: Lock, fault: Fault, progress: Progress
    ) -> None:
        self._trials, self._old, self._new = trials, old, new
        self._fault, self._progress = fault, progress
        self._locks: dict[frozenset[tuple[str, str]], Lock | None] = {}
        self.outcomes = {_wheels(new): True}  # whether each set of wheels breaks

    def _lock(self, versions: Versions) -> Lock | None:
        if (key := frozenset(versions.items())) not in self._locks:
            self._locks[key] = self._trials.resolve_from(self._old, self._new, versions)
        return self._locks[key]

    def moved(self, versions: Versions) -> frozenset[str] | None:
        if not (lock := self._lock(versions)):
            return None
        return frozenset(n for n, v in lock.versions.items() if self._old.versions.get(n) != v)

    def breaks(self, versions: Versions) -> bool:
        if not (lock := self._lock(versions)):
            return False  # What cannot be installed breaks nobody.
        if _wheels(lock) not in self.outcomes:
            self.outcomes[_wheels(lock)] = breaks = self._trials.shows(lock, self._fault)
            moved = [f"{name} {lock.versions[name]}" for name in sorted(self.moved(versions) or ())]
            verdict = f"{self._fault.check.name} {'fails' if breaks else 'passes'}"
            self._progress.note(f"With {first_few(moved, 6) or 'the locked wheels'}, {verdict}.")
        return self.outcomes[_wheels(lock)]
