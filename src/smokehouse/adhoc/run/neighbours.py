"""A run failed in the code of several packages. Other releases of them are run, to find a pin."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from smokehouse.adhoc.pinned import from_pins
from smokehouse.adhoc.request import Request
from smokehouse.adhoc.run.answer import with_runs
from smokehouse.adhoc.run.question import Question
from smokehouse.audit.findings import RUN, Cell, Finding, Fix, Report
from smokehouse.audit.installation import Installation
from smokehouse.errors import SmokehouseError, Unavailable
from smokehouse.lock.culprits import Versions, culprits, releases_between
from smokehouse.matrix.pins import Pin
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources


class _Search:
    """Each trial has the suspects as they were on vLLM's day, but for those that it names."""

    def __init__(
        self,
        request: Request,
        now: Installation,
        earlier: Versions,
        cell: Cell,
        question: Question,
        progress: Progress,
    ) -> None:
        self._request, self._now, self._earlier, self._cell = request, now, earlier, cell
        self._question, self._progress = replace(question, fix_seconds=0), progress
        self._end = time.monotonic() + question.fix_seconds
        self.outcomes: dict[tuple[Pin, ...], str] = {}

    def moved(self, versions: Versions) -> frozenset[str]:
        return frozenset(versions)  # Pins are installed as they are.

    def breaks(self, versions: Versions) -> bool:
        wanted = {**self._earlier, **versions}
        now = self._now.versions
        pins = tuple(Pin(name, f"=={wanted[name]}") for name in wanted if wanted[name] != now[name])
        if pins and pins not in self.outcomes:
            if time.monotonic() > self._end:
                raise Unavailable("the time for fixes is spent.", "raise --fix-time.")
            with self._progress.step(f"Trying {' '.join(map(str, pins))}"):
                self.outcomes[pins] = self._run(pins)
        return not pins or self.outcomes[pins] != "pass"

    def _run(self, pins: tuple[Pin, ...]) -> str:
        request = self._request.with_pins(pins, self._now.stack.python)
        subject, report = from_pins(request, Progress()), Report((), (self._cell,), False)
        names = request.target_names
        ran = with_runs(
            report, subject.installation, subject.runner, self._question, names, Progress()
        )
        outcomes = {cell.run.outcome for cell in ran.cells if cell.run}
        return min(outcomes, key=["fail", "not-run", "pass"].index)


def _on_vllms_day(request: Request, now: Installation, suspects: Sequence[str]) -> Versions:
    pin = next((pin for pin in request.pins if pin.name == "vllm"), None)
    if not pin or pin.file:
        return {}
    others = (Pin(name) for name in suspects if name != pin.name)
    alone = (replace(pin, specifier=f"=={now.versions['vllm']}"), *others)
    then = replace(
        request, pins=alone, python=now.stack.python, as_of="auto", is_whole=False, hashes={}
    )
    installation = from_pins(then, Progress()).installation
    return {
        name: each
        for name, each in installation.versions.items()
        if name not in installation.unread
    }


def _mended(report: Report, cell: Cell, finding: Finding, search: _Search) -> Report:
    gpus = (cell.run and cell.run.gpus) or 1
    tried = {" ".join(map(str, pins)): outcome for pins, outcome in search.outcomes.items()}
    # The search closes in, so the last that passed is the nearest to the user's own versions.
    if passed := [pins for pins, outcome in tried.items() if outcome == "pass"]:
        changed = replace(
            finding, fix=f"pin {passed[-1]}. That was run, and passed.", is_mended=True
        )
    else:
        lines = (f"With {pins}, as on vLLM's own day, it did not pass either." for pins in tried)
        changed = replace(finding, fix="\n".join([finding.fix, *lines]))
    fixes = tuple(Fix(f"pip install {pins}", gpus, outcome) for pins, outcome in tried.items())
    run = cell.run and replace(cell.run, fixes=(*cell.run.fixes, *fixes))
    return replace(
        report,
        findings=tuple(changed if each is finding else each for each in report.findings),
        cells=tuple(replace(cell, run=run) if each is cell else each for each in report.cells),
    )


def with_neighbours_run(
    report: Report, request: Request, now: Installation, question: Question, progress: Progress
) -> Report:
    """For the first failure that no change of the arguments has mended."""
    failures = (each for each in report.findings if (each.rule, each.severity) == (RUN, "error"))
    finding = next(
        (each for each in failures if len(each.involved) > 1 and not each.is_mended), None
    )
    if not (finding and question.fix_seconds):
        return report
    with progress.step("Resolving as of vLLM's own day"):
        then = _on_vllms_day(request, now, finding.involved)
    earlier = {name: then[name] for name in finding.involved if name in then}
    releases = releases_between(
        earlier, now.versions, now.stack, Catalog(now.stack, read_sources(Path()))
    )
    if not releases:
        return report
    cell = next(cell for cell in report.cells if cell.target in finding.targets)
    search = _Search(request, now, earlier, cell, question, progress)
    with suppress(SmokehouseError):
        if not search.breaks({}):
            culprits(releases, search)
    return _mended(report, cell, finding, search)
