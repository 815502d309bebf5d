"""The report as data: a row for each stack, and a square for each of its targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from smokehouse.errors import BadInput
from smokehouse.hardware.targets import TARGETS, Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Stack
from smokehouse.release.evidence import CheckRun, TargetEvidence, failures_of
from smokehouse.release.gate import (
    Candidate,
    candidate_of,
    describe_disputes,
    describe_failure,
    describe_holds,
    describe_missing,
)
from smokehouse.results.cells import Cell, Outcome
from smokehouse.results.releases import Release, last_release


@dataclass(frozen=True)
class Square:
    target: str
    outcome: Outcome  # against the rung that is required
    required: str
    proven: str | None
    backend: str | None
    oldest_driver: str | None
    causes: list[str]
    aside: str | None  # what a result that does not count has shown
    checks: list[CheckRun]

    @property
    def label(self) -> str:
        return "failed" if self.outcome == "fail" else self.proven or "not run"


@dataclass(frozen=True)
class Row:
    stack: str
    digest: str | None = None
    release: Release | None = None
    alarms: list[str] = field(default_factory=list)
    squares: dict[str, Square] = field(default_factory=dict)


@dataclass(frozen=True)
class Grid:
    targets: list[str]
    rows: list[Row]

    @property
    def is_broken(self) -> bool:
        failed = (s.outcome == "fail" for row in self.rows for s in row.squares.values())
        return any(failed) or any(row.alarms for row in self.rows)


def grid_of(selection: Sequence[tuple[Stack, Sequence[Target]]]) -> Grid:
    used = {target for _, targets in selection for target in targets}
    return Grid([t.name for t in TARGETS if t in used], [_row(*each) for each in selection])


def _row(stack: Stack, targets: Sequence[Target]) -> Row:
    try:
        candidate, release = candidate_of(stack, current_lock(stack)), last_release(stack)
    except BadInput as error:  # One stack's stale lock should not cost the others their report.
        return Row(stack.name, alarms=[f"{error.message} Fix: {error.fix}"])
    digest = candidate.build.digest if candidate.build else None
    alarms = list(_alarms(candidate, release)) if release else []
    selected = [evidence for evidence in candidate.targets if evidence.target in targets]
    squares = {evidence.target.name: _square(candidate, evidence) for evidence in selected}
    return Row(stack.name, digest, release, alarms, squares)


def _alarms(candidate: Candidate, release: Release) -> Iterator[str]:
    if serving := release.serving:
        for failure in failures_of(candidate.stack, serving, candidate.all_builds, candidate.cells):
            if failure.cell and failure.blocks:
                yield (
                    f"The released image {serving[:19]} now fails on {failure.cell.target}. "
                    f"{describe_failure(failure)}"
                )
    if release.status == "interrupted":
        yield f"Its release was interrupted: {' '.join(release.reasons)}"


def _last_without_image(candidate: Candidate, evidence: TargetEvidence) -> Cell | None:
    """Where no image ran, the last word is that of a failed build or a virtual environment."""
    if evidence.failures or any(run.cell for run in evidence.checks):
        return None
    wanted = (evidence.target.name, candidate.lock.checksum)
    own = [cell for cell in candidate.cells if (cell.target, cell.lock) == wanted]
    return own[-1] if own and not own[-1].image else None


def _square(candidate: Candidate, evidence: TargetEvidence) -> Square:
    outcome, failures, aside = evidence.outcome, evidence.failures, None
    failed = {failure.check.name for failure in evidence.blocking}
    checks = [run for run in evidence.checks if run.check.name not in failed]
    if last := _last_without_image(candidate, evidence):
        failures = [CheckRun(check, last) for check in last.checks if check.outcome == "fail"]
        checks = [CheckRun(check, last) for check in last.checks if check.outcome != "fail"]
        if failures:
            outcome = "fail"
        if last.runner == "venv":
            aside = (
                f"import {last.reached('import')} in a virtual environment, which proves no image"
            )
    causes = [describe_failure(failure) for failure in failures if failure.blocks]
    causes += describe_holds(evidence)
    if evidence.missing and not causes:
        no_image = "no image is built from today's matrix."
        causes = [describe_missing(evidence) if candidate.build else no_image]
    causes += describe_disputes(evidence)
    return Square(
        target=evidence.target.name,
        outcome=outcome,
        required=evidence.required,
        proven=evidence.proven,
        backend=evidence.backend,
        oldest_driver=evidence.oldest_driver,
        causes=causes,
        aside=aside,
        checks=failures + evidence.unplaced + checks,
    )
