"""The report as data: a row for each stack, and a cell for each of its targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from smokehouse.errors import BadInput
from smokehouse.hardware.targets import TARGETS, Target, find_target, fold_spelling, usual_product
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Stack
from smokehouse.release import gate
from smokehouse.release.evidence import CheckRun, TargetEvidence, failures_of
from smokehouse.release.nights import Night, nights_of
from smokehouse.release.servings import Serving, serving_of
from smokehouse.release.statements import main_among, sbom_of, versions_in
from smokehouse.results.cells import Cell, Outcome, Rung, rungs_needed, rungs_of
from smokehouse.results.releases import Release, releases_of

Standing = Literal["released", "ready", "candidate", "unproven", "blocked", "withdrawn", "unknown"]
NO_IMAGE = "no image is built from today's matrix."
_HEADLINES: dict[Standing, str] = {
    "released": "is released",
    "ready": "has the evidence for a release",
    "candidate": "is a candidate: it passed all that could run, and lacks a required step",
    "unproven": "is not proven yet",
    "blocked": "is blocked by a fault",
    "withdrawn": "was rolled back, and its newest image is withdrawn",
    "unknown": "could not be judged",
}


class Step(NamedTuple):
    rung: Rung
    outcome: Outcome
    is_needed: bool  # for a release
    place: str  # the card that it passed on, real or virtual

    @property
    def mark(self) -> str:
        return {"pass": "✓", "fail": "✗"}.get(self.outcome) or ("○" if self.is_needed else "·")


@dataclass(frozen=True)
class GridCell:
    target: str
    card: str
    outcome: Outcome  # against the rung that is required
    required: str
    proven: str | None
    backend: str | None
    oldest_driver: str | None
    causes: list[str]
    aside: str | None  # what a result that does not count has shown
    steps: list[Step]
    checks: list[CheckRun]
    servings: dict[str, Serving]  # by the name of a model; the built-in one has none

    @property
    def ran_on_hardware(self) -> bool:
        return any(step.rung == "forward" and step.outcome != "not-run" for step in self.steps)

    @property
    def climb(self) -> str:
        return "".join(step.mark for step in self.steps)

    @property
    def label(self) -> str:
        if self.outcome == "fail":
            return "failed"
        return f"to {self.proven}" if self.proven else "not run"


@dataclass(frozen=True)
class Row:
    stack: str
    digest: str | None = None
    release: Release | None = None
    alarms: list[str] = field(default_factory=list)
    cells: dict[str, GridCell] = field(default_factory=dict)
    standing: Standing = "unknown"
    reasons: list[str] = field(default_factory=list)  # against a release, each once
    models: dict[str, str] = field(default_factory=dict)  # how far each has been run
    changes: list[str] | None = None  # since the last release, if that is known
    versions: dict[str, str] = field(default_factory=dict)  # of the newest image's main packages
    nights: list[Night] = field(default_factory=list)

    @property
    def live_versions(self) -> dict[str, str]:
        return main_among(self.release.contents or {}) if self.release and self.live else {}

    @property
    def is_waiting(self) -> bool:
        return self.standing != "released"

    @property
    def shown_models(self) -> list[str]:
        """Its own, or else the built-in one."""
        names = (name for cell in self.cells.values() for name in cell.servings if name)
        return list(dict.fromkeys(names)) or ([""] if self.digest else [])

    @property
    def never_on_hardware(self) -> list[str]:
        return [cell.card for cell in self.cells.values() if not cell.ran_on_hardware]

    @property
    def headline(self) -> str:
        return _HEADLINES[self.standing]

    @property
    def live(self) -> str | None:
        """What its tag served at its last turn at the gate, whatever the matrix says now."""
        if not (self.release and self.release.serving):
            return None
        tag = f":{self.release.live}" if self.release.live else ""
        return f"{self.release.repository}{tag}@{self.release.serving_list or self.release.serving}"


@dataclass(frozen=True)
class Grid:
    targets: list[str]
    rows: list[Row]

    def card_of(self, target: str) -> str:
        """All that its column stands for."""
        cards = (row.cells[target].card for row in self.rows if target in row.cells)
        return ", ".join(dict.fromkeys(cards))

    @property
    def summary(self) -> str:
        live = sum(bool(row.live) for row in self.rows)
        ready = sum(row.standing == "ready" for row in self.rows)
        held = sum(row.is_waiting for row in self.rows) - ready
        waiting = f"{ready} ready to release, {held} held back" if ready or held else "nothing"
        return f"Live: {live} of {len(self.rows)} stacks. Waiting: {waiting}."

    @property
    def is_broken(self) -> bool:
        failed = (s.outcome == "fail" for row in self.rows for s in row.cells.values())
        return any(failed) or any(row.alarms for row in self.rows)


def grid_of(selection: Sequence[tuple[Stack, Sequence[Target]]]) -> Grid:
    used = {target for _, targets in selection for target in targets}
    return Grid([t.name for t in TARGETS if t in used], [_row(*each) for each in selection])


def _row(stack: Stack, targets: Sequence[Target]) -> Row:
    row = Row(stack.name)
    try:
        if releases := releases_of(stack):
            row = Row(stack.name, release=releases[-1], nights=nights_of(releases))
        candidate = gate.candidate_of(stack, current_lock(stack))
    except BadInput as error:  # One stack's stale lock should not cost the others their report.
        return replace(row, alarms=[f"{error.message} Fix: {error.fix}"])
    release = row.release
    digest = candidate.build.digest if candidate.build else None
    alarms = list(_alarms(candidate, release)) if release else []
    selected = [evidence for evidence in candidate.targets if evidence.target in targets]
    cells = {evidence.target.name: _grid_cell(candidate, evidence) for evidence in selected}
    standing, reasons = _standing(candidate, releases)
    return replace(
        row,
        digest=digest,
        alarms=alarms,
        cells=cells,
        standing=standing,
        reasons=reasons,
        models=_models(candidate),
        changes=_changes(candidate, release),
        versions=main_among(candidate.lock.versions),
    )


def _standing(candidate: gate.Candidate, releases: list[Release]) -> tuple[Standing, list[str]]:
    """The scan and the registry are known only from the last turn at the gate."""
    release, reasons = releases[-1] if releases else None, list(candidate.reasons())
    digest = candidate.build and candidate.build.digest
    judged = release if release and digest and release.digest == digest else None
    if judged and judged.status == "refused":
        reasons += judged.other_reasons
    # A later turn may have judged another image, and says nothing of this one.
    of_it = [each for each in releases if digest and digest in (each.withdrawn, each.serving)]
    if of_it and of_it[-1].withdrawn == digest:
        return "withdrawn", reasons
    if candidate.is_broken or (judged and judged.other_reasons and judged.is_broken):
        return "blocked", reasons
    if reasons:
        is_candidate = candidate.passed_all_that_could_run and not (judged and judged.other_reasons)
        return "candidate" if is_candidate else "unproven", reasons
    return "released" if judged and judged.serving == judged.digest else "ready", []


def _models(candidate: gate.Candidate) -> dict[str, str]:
    models = {}
    for name, model in candidate.stack.models.items():
        places: dict[str, list[str]] = {}
        for evidence in candidate.targets:
            if name in candidate.stack.models_on(evidence.target):
                card = _card(candidate.stack, evidence.target)
                places.setdefault(serving_of(name, evidence).how, []).append(card)
        said = (f"{how} on {', '.join(cards)}" for how, cards in places.items())
        models[f"{name} ({model.hub or model.path})"] = "; ".join(said)
    return models


def _changes(candidate: gate.Candidate, release: Release | None) -> list[str] | None:
    if not (release and candidate.build):
        return None
    is_new_there = release.serving == release.digest == candidate.build.digest
    before = release.previous if is_new_there else release.contents
    if before is None:
        return [] if release.status == "unchanged" else None
    after = versions_in(sbom_of(candidate.lock, candidate.build))
    names = sorted({*before, *after}, key=lambda name: (name != "vllm", name.endswith(")"), name))
    moved = (name for name in names if before.get(name) != after.get(name))
    return [f"{name} {before.get(name, 'none')} → {after.get(name, 'none')}" for name in moved]


def _card(stack: Stack, target: Target) -> str:
    """As the matrix names it, or else the commonest of its architecture."""
    named = (name for name in stack.target_names if find_target(name) == target)
    product = next((n for n in named if fold_spelling(n) != fold_spelling(target.name)), None)
    return (product or usual_product(target) or target.name.removeprefix("cpu-")).upper()


def _steps(evidence: TargetEvidence) -> list[Step]:
    needed = rungs_needed(evidence.target, evidence.required, evidence.outcome_of("forward"))
    steps = []
    for rung in rungs_of(evidence.target):
        outcome, place = evidence.outcome_of(rung), ""
        if rung in ("launch", "forward") and outcome == "pass" and (card := evidence.ran_on(rung)):
            place = f"{'virtual' if rung == 'launch' else 'real'} {card.name}"
        steps.append(Step(rung, outcome, rung in needed, place))
    return steps


def _alarms(candidate: gate.Candidate, release: Release) -> Iterator[str]:
    if serving := release.serving:
        for failure in failures_of(candidate.stack, serving, candidate.all_builds, candidate.cells):
            if failure.cell and failure.blocks:
                yield (
                    f"The released image {serving[:19]} now fails on {failure.cell.target}. "
                    f"{gate.describe_failure(failure)}"
                )
    if release.status == "interrupted":
        yield f"Its release was interrupted: {' '.join(release.reasons)}"


def _last_without_image(candidate: gate.Candidate, evidence: TargetEvidence) -> Cell | None:
    """Where no image ran, the last word is that of a failed build or a virtual environment."""
    if evidence.failures or any(run.cell for run in evidence.checks):
        return None
    wanted = (evidence.target.name, candidate.lock.checksum)
    own = [cell for cell in candidate.cells if (cell.target, cell.lock) == wanted]
    return own[-1] if own and not own[-1].image else None


def _grid_cell(candidate: gate.Candidate, evidence: TargetEvidence) -> GridCell:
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
    causes = [gate.describe_failure(failure) for failure in failures if failure.blocks]
    causes += gate.describe_holds(evidence)
    if evidence.missing and not causes:
        causes = [gate.describe_missing(evidence) if candidate.build else NO_IMAGE]
    causes += gate.describe_disputes(evidence)
    return GridCell(
        target=evidence.target.name,
        card=_card(candidate.stack, evidence.target),
        steps=_steps(evidence),
        outcome=outcome,
        required=evidence.required,
        proven=evidence.proven,
        backend=evidence.backend,
        oldest_driver=evidence.oldest_driver,
        causes=causes,
        aside=aside,
        checks=failures + evidence.unplaced + checks,
        servings={
            name: serving_of(name, evidence)
            for name in (*candidate.stack.models_on(evidence.target), "")
        },
    )
