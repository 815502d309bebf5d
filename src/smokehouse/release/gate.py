"""Whether a stack's newest image may be released, from the results alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from smokehouse.hardware.cuda import is_older
from smokehouse.hardware.targets import Target
from smokehouse.image.context import context_of
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.reference import parse_reference
from smokehouse.release.evidence import CheckRun, TargetEvidence, evidence_on
from smokehouse.release.servings import serving_of
from smokehouse.results.builds import IMAGE_REVISION, Build, builds_of
from smokehouse.results.cells import Cell, cells_of

_NEEDS_A_CARD = re.compile(r"a GPU of sm\d+(, such as the [\w-]+)?")


@dataclass(frozen=True)
class Candidate:
    """A stack's newest image, with all that is known for and against it."""

    stack: Stack
    lock: Lock
    build: Build | None  # the newest of what the matrix and the lock now render to
    all_builds: list[Build]
    cells: list[Cell]  # every result of the stack
    targets: list[TargetEvidence]
    is_outdated: bool  # `build` is then an earlier Smokehouse's image of the same lock

    @property
    def is_broken(self) -> bool:
        return any(evidence.blocking for evidence in self.targets)

    @property
    def passed_all_that_could_run(self) -> bool:
        is_locked = bool(self.build and parse_reference(self.build.base).digest)
        passed = all(each.passed_all_that_could_run for each in self.targets)
        return is_locked and passed and not self.is_outdated

    def reasons(self) -> Iterator[str]:
        """Against a release. With none, it may go."""
        fix = f"Run `smokehouse build {self.stack.name} --push`, then `smokehouse smoke`."
        if not self.build:
            signed = ", with a signed record" if self.stack.sign else ""
            yield f"no image has been built from today's matrix and lock{signed}. {fix}"
            return
        if self.is_outdated:
            yield f"an earlier Smokehouse built its image, and this one builds another. {fix}"
            return
        if not parse_reference(self.build.base).digest:
            yield f"its base, {self.build.base}, is not named by digest. Build it on one that is."
        digest = self.build.digest
        own = ((e.target.name, r) for e in self.targets for r in _against(self.stack, e, digest))
        yield from by_targets(own)

    def notes(self) -> Iterator[str]:
        """All that makes this release less than the default."""
        for name, value in self.build.overrides.items() if self.build else ():
            yield f"built with --{name} {value}."
        for override in self.stack.overrides:
            yield f"{override} is forced against what other packages declare."
        for name, reason in self.stack.omit.items():
            yield f"{name} is left out: {reason}"
        for waiver in self.stack.waivers:
            finding = f"the audit's `{waiver.rule}` on {waiver.package}"
            yield f"{finding} is waived until {waiver.until}: {waiver.reason}"
        own = ((e.target.name, note) for e in self.targets for note in _notes(self.stack, e))
        yield from by_targets(own)


def candidate_of(stack: Stack, lock: Lock) -> Candidate:
    rendered = context_of(stack, lock).checksum()
    builds, cells = builds_of(stack), cells_of(stack)
    fitting = [each for each in builds if each.context == rendered]
    # After an upgrade, what was proven is still shown. It earns no release.
    earlier = [b for b in builds if b.image_revision < IMAGE_REVISION and b.lock == lock.checksum]
    build = next(iter(fitting or earlier), None)
    is_outdated = bool(build and not fitting)
    targets = []
    for target in stack.targets:
        own = [cell for cell in cells if cell.target == target.name]
        targets.append(evidence_on(stack, lock, target, build, builds, own))
    return Candidate(stack, lock, build, builds, cells, targets, is_outdated)


def describe_failure(failure: CheckRun) -> str:
    check, cell = failure.check, failure.cell
    if not cell:
        return f"{check.name} failed: {check.detail}"
    machine = cell.machine or "a cluster"
    return f"{check.name} failed on {machine}, {cell.time:%Y-%m-%d}: {check.detail}"


def describe_missing(evidence: TargetEvidence) -> str:
    first = evidence.missing[0]
    discounted = "".join(f" Results {why} do not count." for why in evidence.discounted)
    return f"{first.name}: {first.detail}{discounted}"


def describe_holds(evidence: TargetEvidence) -> Iterator[str]:
    described = {}
    for failure in evidence.holding:
        if failure.cell and (image := failure.cell.image):
            described[image.id, failure.check.name] = (
                f"{describe_failure(failure)} That was in {image.reference}, whose digest is "
                "unknown, so it may be this image. If it is another, "
                f"{_how_to_waive(image.id, failure, evidence.target)}"
            )
    yield from described.values()


def describe_disputes(evidence: TargetEvidence) -> Iterator[str]:
    disputed = {each.check.name: each.disputed_by for each in evidence.failures}
    for name, real in disputed.items():
        if real:
            yield (
                f"the virtual card and a real one disagree: {name} failed, and the same check "
                f"passed on the {real.name} with driver {real.driver}. The real card counts."
            )


def _how_to_waive(digest: str, failure: CheckRun, target: Target) -> str:
    waiver = f"digest: {digest[7:19]}, check: {failure.check.name}, targets: [{target}], reason: …"
    return f"add to `waive-failures`: {{{waiver}}}."


def _against(stack: Stack, evidence: TargetEvidence, digest: str) -> Iterator[str]:
    target = evidence.target
    for failure in {each.check.name: each for each in evidence.blocking}.values():
        reason = describe_failure(failure)
        if failure.check.rung != "audit":
            reason += (
                f" If that was no fault of the image, {_how_to_waive(digest, failure, target)}"
            )
        yield reason
    yield from describe_holds(evidence)
    if evidence.missing and not evidence.blocking:
        reason = f"{evidence.required} is required, and {evidence.proven or 'nothing'} is proven. "
        reason += describe_missing(evidence)
        if not evidence.passed_all_that_could_run:
            reason += f" Run `smokehouse smoke {stack.name}`."
        elif evidence.proven:
            reason += f" Or lower it: `require: {{{target}: {evidence.proven}}}`."
        yield reason


def _notes(stack: Stack, evidence: TargetEvidence) -> Iterator[str]:
    if evidence.required != "forward" and evidence.proven != "forward":
        yield f"the matrix requires only {evidence.required}, so it has not run on this hardware."
    if evidence.proven == "launch":
        yield "its numbers were right on a virtual card, which runs no machine code."
        for model in stack.models_on(evidence.target):
            numbers = serving_of(model, evidence).numbers
            if numbers and numbers.outcome == "unchecked":
                yield f"the numbers of {model} are unchecked, since {numbers.reason}."
    passes = (run for run in evidence.checks if run.check.outcome == "pass")
    if any(run.cell and run.cell.emulated for run in passes if run.check.rung != "audit"):
        yield f"it was probed under an emulator of {stack.arch}."
    yield from describe_disputes(evidence)
    failures = (*evidence.failures, *evidence.unplaced)
    for check, reason in {run.check.name: run.waived for run in failures if run.waived}.items():
        yield f"a failure of {check} is waived: {reason}"
    yield from dict.fromkeys(run.check.limit for run in evidence.checks if run.check.limit)
    yield from evidence.caveats
    allowed = stack.drivers.get(evidence.target) or evidence.oldest_driver
    if not (allowed and evidence.target.is_gpu):
        return
    ran = [run.cell for run in evidence.checks if run.check.rung == "forward" and run.cell]
    for driver in sorted({cell.hardware.driver for cell in ran if cell.hardware}, key=str):
        if not driver:
            yield f"the evidence's driver is unknown, and the stack allows {allowed}."
        elif is_older(allowed, driver):
            yield f"the evidence is from driver {driver}, and the stack allows the older {allowed}."


def once(said: Iterable[tuple[str, str]]) -> list[tuple[list[str], str]]:
    """From pairs of a target and a text. Texts that differ only in naming their target are one."""
    groups: dict[str, dict[str, str]] = {}
    for target, text in said:
        general = _NEEDS_A_CARD.sub("a GPU of the target", text)
        general = re.sub(rf"\b{re.escape(target)}\b(?=[]:])", "TARGET", general)
        general = re.sub(rf"\b{re.escape(target)}\b", "the target", general)
        groups.setdefault(general, {})[target] = text
    return [
        (list(texts), general if len(set(texts.values())) > 1 else next(iter(texts.values())))
        for general, texts in groups.items()
    ]


def by_targets(said: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{', '.join(targets)}: {text}" for targets, text in once(said)]
