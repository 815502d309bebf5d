"""All the evidence for one image on one target, merged.

A failure stands until it is waived, whatever ran later. `not-run` replaces nothing. A rung passes
only if each check that today's matrix asks for has passed in the image, as today's matrix asks it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from smokehouse.audit.findings import Report
from smokehouse.hardware.cuda import is_older
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.release.models import CurrentModel
from smokehouse.results.audit_rung import expectations_checksum
from smokehouse.results.builds import Audited, Build
from smokehouse.results.cells import (
    ON_VIRTUAL_CARD,
    RUNGS,
    Cell,
    Check,
    Hardware,
    Outcome,
    Rung,
    combined,
    is_outdated,
    rungs_needed,
    rungs_of,
)
from smokehouse.run.plan import Conditions, plan_for
from smokehouse.run.protocol import Device, Learned
from smokehouse.virtual_gpu.cards import CARDS, card_for

_UNVERIFIED = (
    "it read parts of wheels, whose hashes cannot be checked. `smokehouse build` reads them whole."
)


class CheckRun(NamedTuple):
    check: Check
    cell: Cell | None  # None for the audit that went with the build, and for a check never run
    waived: str | None = None  # the reason
    disputed_by: Hardware | None = None  # the real card that passed what the virtual one failed
    is_discounted: bool = False  # It was turned into `not-run` here, and not by its machine.

    @property
    def blocks(self) -> bool:
        return not (self.waived or self.disputed_by)

    @property
    def says_what_it_needs(self) -> bool:
        """As against having crashed, or having passed in a way that does not count."""
        is_in_doubt = self.is_discounted or self.check.unfinished or is_outdated(self.check)
        return bool(self.cell) and not is_in_doubt

    def as_not_run(self, detail: str) -> "CheckRun":
        update = {"outcome": "not-run", "detail": detail, "log": None, "fix": None, "limit": None}
        return self._replace(check=self.check.model_copy(update=update), is_discounted=True)


@dataclass(frozen=True)
class TargetEvidence:
    target: Target
    required: Rung
    checks: list[CheckRun]  # the best of each that is asked for
    failures: list[CheckRun]  # every one of this image, the waived among them
    unplaced: list[CheckRun]  # failures of an image of unknown digest, which may be this one
    discounted: list[str]  # why other results of this cell do not count
    caveats: list[str]
    backend: str | None
    oldest_driver: str | None

    @property
    def blocking(self) -> list[CheckRun]:
        return [failure for failure in self.failures if failure.blocks]

    @property
    def holding(self) -> list[CheckRun]:
        return [failure for failure in self.unplaced if not failure.waived]

    def outcome_of(self, rung: Rung) -> Outcome:
        if any(failure.check.rung == rung for failure in self.blocking):
            return "fail"
        return combined(run.check.outcome for run in self.checks if run.check.rung == rung)

    @property
    def proven(self) -> Rung | None:
        """The highest rung that passes, with all those below it."""
        for highest in reversed(rungs_of(self.target)):
            if all(self.outcome_of(rung) == "pass" for rung in self._needed_for(highest)):
                return highest
        return None

    def _needed_for(self, rung: Rung) -> list[Rung]:
        return rungs_needed(self.target, rung, self.outcome_of("forward"))

    @property
    def missing(self) -> list[Check]:
        needed = self._needed_for(self.required)
        checks = (run.check for run in self.checks)
        return [check for check in checks if check.rung in needed and check.outcome != "pass"]

    @property
    def passed_all_that_could_run(self) -> bool:
        """Each check below the hardware has passed, or has said why its machine cannot run it."""
        if self.blocking or self.holding or self.outcome_of("import") != "pass":
            return False
        asked = (r for r in self.checks if r.check.rung != "forward" or r.check.name == "hardware")
        unproven = (run for run in asked if run.check.outcome != "pass")
        is_known = all(run.says_what_it_needs for run in unproven)
        return not self.missing or (is_known and self.outcome_of("audit") == "pass")

    def ran_on(self, rung: Rung) -> Hardware | None:
        """The real card or CPU of the forward rung, or the virtual card of launch."""
        cells = (r.cell for r in self.checks if r.check.rung == rung and r.check.outcome == "pass")
        used = (c.hardware if rung == "forward" else c.virtual_card for c in cells if c)
        return next(filter(None, used), None)

    @property
    def outcome(self) -> Outcome:
        if self.blocking:
            return "fail"
        return "not-run" if self.missing or self.holding else "pass"


def evidence_on(
    stack: Stack,
    lock: Lock,
    target: Target,
    build: Build | None,
    all_builds: Sequence[Build],
    cells: Sequence[Cell],
) -> TargetEvidence:
    """`build` is the image that is judged. `cells` are this target's results, the oldest first."""
    asked = expectations_checksum(stack, lock, target)
    objections = [_objection(cell, build, asked) for cell in cells]
    counted = [cell for cell, objection in zip(cells, objections, strict=True) if not objection]
    audits = _audits_with_builds(build, all_builds, target, asked)
    models = _models(stack, counted)
    product = card_for(target, stack.target_names)
    runs = list(_counted_runs(audits, counted, models, product and CARDS[product]["name"]))
    best = _best_of_each(runs)

    # What vLLM's selector said outranks the audit's guess.
    selector = best.get("selector")
    selected_in = selector.cell if selector and selector.check.outcome == "pass" else None
    known: Audited | Cell | None = selected_in
    if not known and (counted or audits):
        known = counted[-1] if counted else audits[-1]
    backend = known.backend if known else None
    also_uses = selected_in.also_uses if selected_in else ()
    found = Learned(backend if target.is_gpu else "cpu", also_uses=also_uses)
    wanted = _asked_for(stack, lock, target, found)
    checks = [_as_counted(best.get(name), rung, name) for rung, name in wanted]
    if all(run.check.outcome == "pass" for run in checks if run.check.rung == "forward"):
        # The real card has stood in for the virtual one.
        checks = [r for r in checks if r.check.rung != "launch" or r.check.outcome == "pass"]
    passed = {run.check.name for run in checks if run.check.outcome == "pass"}
    failures = [run for run in runs if (run.check.rung, run.check.outcome) == ("audit", "fail")]
    if build:
        failures += failures_of(stack, build.digest, all_builds, cells)
    return TargetEvidence(
        target=target,
        required=RUNGS[RUNGS.index(stack.required.get(target.name, "forward"))],
        checks=checks,
        failures=failures,
        unplaced=_unplaced_failures(stack, lock, all_builds, cells),
        discounted=sorted(set(filter(None, objections))),
        caveats=[model.caveat for name, model in models.items() if name in passed and model.caveat],
        backend=backend,
        oldest_driver=known.oldest_driver if known else None,
    )


def _objection(cell: Cell, build: Build | None, asked: str) -> str | None:
    """Why none of a result's passes counts."""
    if cell.lacks_signature:
        return "that are not signed"
    if cell.runner != "container":
        return "from a virtual environment"
    if not (cell.image and cell.image.digest):
        return "for an image of unknown digest"
    if not build or cell.image.digest != build.digest:
        return "for another digest"
    if cell.asked != asked:
        return "from before the matrix or the lock changed"
    return None


def _audits_with_builds(
    build: Build | None, all_builds: Sequence[Build], target: Target, asked: str
) -> list[Audited]:
    """The oldest first. One image may have been built many times."""
    same_image = (each for each in reversed(all_builds) if build and each.digest == build.digest)
    audits = (each.audits.get(target.name) for each in same_image)
    return [audit for audit in audits if audit and audit.asked == asked]


def _models(stack: Stack, cells: Sequence[Cell]) -> dict[str, CurrentModel]:
    """By the name of its check."""
    models = {}
    for name, model in stack.models.items():
        if model.hub:
            continue  # The lock pins it, and a result counts only for its own lock.
        for own in (f"model-{name}", f"{ON_VIRTUAL_CARD}model-{name}"):
            runs = [check for cell in cells for check in cell.checks if check.name == own]
            models[own] = CurrentModel(stack, name, runs)
    return models


def _counted_runs(
    audits: Sequence[Audited],
    cells: Sequence[Cell],
    models: dict[str, CurrentModel],
    card: str | None,
) -> Iterator[CheckRun]:
    """Every check, with each pass that was not earned turned into `not-run` and its reason."""
    sources: list[Audited | Cell] = [*audits, *cells]
    for source in sources:
        cell = source if isinstance(source, Cell) else None
        for check in source.checks:
            run = CheckRun(check, cell)
            if check.outcome == "pass":
                doubt = _doubt(run, source.wheels_verified, models) or _other_card(run, card)
                run = run.as_not_run(doubt) if doubt else run
            yield run


def _other_card(run: CheckRun, card: str | None) -> str | None:
    used = run.cell and run.cell.virtual_card
    if run.check.rung != "launch" or (used and used.name == card):
        return None
    return f"its pass was not on a virtual {card}."


def _doubt(run: CheckRun, wheels_verified: bool, models: dict[str, CurrentModel]) -> str | None:
    check = run.check
    if check.rung == "audit":
        return None if wheels_verified else _UNVERIFIED
    if check.rung == "forward" and not (run.cell and run.cell.hardware):
        return "its pass names no hardware."
    if is_outdated(check):
        return "its probe has been made stricter since it passed. Run `smokehouse smoke` again."
    if check.name in models:
        return models[check.name].objection(check)
    return None


def _best_of_each(runs: Sequence[CheckRun]) -> dict[str, CheckRun]:
    """By name: the last pass, or else the last run that was unfinished, or else the last run."""
    unfinished = {run.check.name: run for run in runs if run.check.unfinished}
    passes = {run.check.name: run for run in runs if run.check.outcome == "pass"}
    best = {run.check.name: run for run in runs} | unfinished | passes
    # An audit that was not clear has no check `audit`, only one for each of its findings.
    findings = (run for run in reversed(runs) if run.check.rung == "audit")
    if "audit" not in best and (last := next(findings, None)):
        best["audit"] = last
    return best


def _as_counted(run: CheckRun | None, rung: Rung, name: str) -> CheckRun:
    if not run:
        detail = "no result has this check."
        never_run = Check(rung=rung, name=name, outcome="not-run", detail=detail)
        return CheckRun(never_run, None)
    if run.check.outcome == "fail":  # A waiver lifts the block, but it is no pass.
        return run.as_not_run("it has failed, and never passed.")
    return run


def _asked_for(
    stack: Stack, lock: Lock, target: Target, found: Learned
) -> Iterator[tuple[Rung, str]]:
    yield "audit", "audit"
    plan = plan_for(stack, lock, [target], Conditions(Report((), (), verified=False)))
    known = plan.targets[target.name].after(found)
    any_card = Device("")  # A card that was absent does not excuse its checks.
    for probe in plan.probes:
        hardware = any_card if probe.rung == "forward" else None
        if probe.is_wanted(replace(known, hardware=hardware, virtual_card=any_card)):
            yield probe.rung, probe.name


def failures_of(
    stack: Stack, digest: str, all_builds: Sequence[Build], cells: Sequence[Cell]
) -> list[CheckRun]:
    """The failed probes of one image, by whichever of its digests a result knew it."""
    digests = {digest}.union(*(build.digests for build in all_builds if build.digest == digest))
    own = [cell for cell in cells if cell.image and cell.image.is_one_of(digests)]
    failures = (failure for cell in own for failure in _failed_probes(stack, cell, digest))
    return [each._replace(disputed_by=_real_card_that_passed(each, own)) for each in failures]


def _real_card_that_passed(failure: CheckRun, cells: Sequence[Cell]) -> Hardware | None:
    """The same check as one of the launch rung. A newer driver accepts more, so it is no proof."""
    failed_in = failure.cell
    virtual = failed_in and failed_in.virtual_card
    if not (failure.check.rung == "launch" and failed_in and virtual and virtual.driver):
        return None
    name = failure.check.name.removeprefix(ON_VIRTUAL_CARD)
    for cell in cells:
        real = cell.hardware
        if cell.target != failed_in.target or not (real and real.driver):
            continue
        for check in cell.checks:
            is_same = check.name == name and (check.revision or 1) >= (failure.check.revision or 1)
            if is_same and check.outcome == "pass" and not is_older(virtual.driver, real.driver):
                return real
    return None


def _unplaced_failures(
    stack: Stack, lock: Lock, all_builds: Sequence[Build], cells: Sequence[Cell]
) -> list[CheckRun]:
    known = {digest for build in all_builds for digest in build.digests}
    failures: list[CheckRun] = []
    for cell in cells:
        image = cell.image
        if image and not image.digest and not image.is_one_of(known) and cell.lock == lock.checksum:
            failures += _failed_probes(stack, cell, image.id)
    return failures


def _failed_probes(stack: Stack, cell: Cell, digest: str) -> Iterator[CheckRun]:
    """The audit is not among them: it is judged anew whenever the matrix changes."""
    for check in cell.checks:
        if check.outcome == "fail" and check.rung != "audit":
            yield CheckRun(check, cell, _waiver_for(stack, digest, cell.target, check))


def _waiver_for(stack: Stack, digest: str, target: str, check: Check) -> str | None:
    for waiver in stack.failure_waivers:
        if (
            digest.removeprefix("sha256:").startswith(waiver.digest)
            and waiver.check.lower() == check.name.lower()
            and target in (waiver.targets or [target])
        ):
            return waiver.reason
    return None
