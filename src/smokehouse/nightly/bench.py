"""Where the canary tries one set of wheels after another, each at most once."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import Broken, Unavailable, first_few
from smokehouse.hardware.targets import Target
from smokehouse.image.context import context_of
from smokehouse.image.request import Options
from smokehouse.image.workshop import ContainerWorkshop
from smokehouse.lock.lockfile import Lock, inputs_of
from smokehouse.lock.resolve import rank_of, tag_ranks
from smokehouse.lock.update import Upgrade, updated_lock
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.nightly.bisect import Trial, Versions
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.results.cells import Cell, Check, rungs_up_to
from smokehouse.smoke.climb import Climber
from smokehouse.smoke.plan import ON_VIRTUAL_CARD, Probe
from smokehouse.smoke.venv import Installer
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources

_GROUNDWORK = ("selector", "toolchain", f"{ON_VIRTUAL_CARD}card")  # what other probes need


class Fault(NamedTuple):
    target: Target
    check: Check


def _wheels(lock: Lock) -> frozenset[str]:
    return frozenset(entry.sha256 for entry in lock.packages)


class Bench:
    def __init__(
        self, stack: Stack, folder: Path, sources: Sources, options: Options, progress: Progress
    ) -> None:
        self._stack, self._progress = stack, progress
        self._catalog = Catalog(stack, sources)
        self._workshop = ContainerWorkshop(options, progress)
        self._climber = Climber(
            None, sources, options, progress, installer=Installer(folder / "env")
        )
        self._breaks: dict[frozenset[str], bool] = {}
        self._attempts: dict[frozenset[tuple[str, str]], Trial] = {}

    @property
    def trials(self) -> int:
        return max(1, len(self._breaks))

    def resolve(self) -> Lock:
        return updated_lock(self._stack, self._catalog, None, Upgrade(), self._workshop)

    def _climber_for(self, lock: Lock) -> Climber:
        """A source build takes an engine. Anything else is quicker in a virtual environment."""
        if not lock.source:
            return self._climber
        context_of(self._stack, lock).write()
        return replace(self._climber, engine=Engine())

    def climb(self, lock: Lock) -> list[Cell]:
        """Every target to the import rung, and the first to a server on a virtual card."""

        def is_wanted(probe: Probe) -> bool:
            serves = "entrypoint" in probe["expect"]
            return probe["rung"] == "import" or probe["name"] in _GROUNDWORK or serves

        first, *others = self._stack.targets
        climber = replace(self._climber_for(lock), is_wanted=is_wanted, rungs=rungs_up_to("launch"))
        cells = climber.climb(self._stack, lock, [first])
        if others:
            cells += replace(climber, rungs=rungs_up_to("import")).climb(self._stack, lock, others)
        return cells

    def first_fault(self, lock: Lock, cells: list[Cell]) -> Fault:
        """The lowest, which is the quickest to try again."""
        self._breaks[_wheels(lock)] = True
        faults = [
            Fault(Target(cell.target), check)
            for cell in cells
            for check in cell.checks
            if check.outcome == "fail"
        ]
        return min(faults, key=lambda fault: len(rungs_up_to(fault.check.rung)))

    def releases_between(self, old: Lock, new: Lock) -> dict[str, list[str]]:
        ranks, releases = tag_ranks(old.python), {}
        for name, was in old.versions.items():
            if (now := new.versions.get(name, was)) == was:
                continue
            offers = self._catalog.in_folders(name) + self._catalog.on_indexes(name)
            usable = {offer.version for offer in offers if rank_of(offer.file, ranks)}
            between = (v for v in usable if Version(was) < v < Version(now) and not v.is_prerelease)
            releases[name] = [was, *map(str, sorted(between)), now]
        return releases

    def attempt(self, old: Lock, new: Lock, fault: Fault, versions: Versions) -> Trial:
        key = frozenset(versions.items())
        if key not in self._attempts:
            self._attempts[key] = self._attempt(old, new, fault, versions)
        return self._attempts[key]

    def _attempt(self, old: Lock, new: Lock, fault: Fault, versions: Versions) -> Trial:
        """The old lock with those versions pinned, so that the rest moves only where it must."""
        pins = (Pin(name, f"=={version}") for name, version in versions.items())
        pinned = replace(self._stack, pins=(*self._stack.pins, *pins))
        start = {"packages": old.packages, "inputs": inputs_of(self._stack)}
        try:
            lock = new.model_copy(update=start)
            lock = updated_lock(pinned, self._catalog, lock, Upgrade(), self._workshop)
        except Broken:
            return Trial(False, frozenset())  # What cannot be installed breaks nobody.
        moved = {name: now for name, now in lock.versions.items() if old.versions.get(name) != now}
        if _wheels(lock) not in self._breaks:
            self._breaks[_wheels(lock)] = breaks = self._shows(lock, fault)
            tried = first_few([f"{name} {version}" for name, version in moved.items()], 6)
            verdict = "fails" if breaks else "passes"
            self._progress.note(
                f"With {tried or 'the locked wheels'}, {fault.check.name} {verdict}."
            )
        return Trial(self._breaks[_wheels(lock)], frozenset(moved))

    def _shows(self, lock: Lock, fault: Fault) -> bool:
        target, check = fault
        if check.rung == "audit" and not lock.source:
            report = audit_image(self._stack, lock, None, [target], self._catalog, self._progress)
            if report.verdict == "unknown":
                raise Unavailable("the audit of a trial is not conclusive.", "try again.")
            return report.verdict == "broken"
        climber = replace(
            self._climber_for(lock),
            rungs=rungs_up_to(check.rung),
            is_wanted=lambda probe: probe["name"] in (check.name, *_GROUNDWORK),
        )
        (cell,) = climber.climb(self._stack, lock, [target])
        if (outcome := cell.rungs[check.rung]) == "not-run":
            causes = (each.detail for each in cell.checks if each.outcome != "pass")
            raise Unavailable(f"{check.name} did not run: {next(causes)}", "try again.")
        return outcome == "fail"
