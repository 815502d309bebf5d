"""One stack's audit and probes, made into its cells' results."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from smokehouse.audit.findings import UNREAD, Report
from smokehouse.errors import Unavailable
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci.registry import Identity, Repository
from smokehouse.reference import parse_reference
from smokehouse.results.audit_rung import audits_of
from smokehouse.results.builds import Audited, Build, builds_of
from smokehouse.results.cells import (
    RUNGS,
    Cell,
    Check,
    Hardware,
    ImageUnderTest,
    Rung,
    Runner,
    combined,
    rungs_of,
    save_cell,
)
from smokehouse.run.runners import Probed
from smokehouse.wheels.wheel import Wheel

_MOST_OF_LOGS = 2**21  # characters, of which JSON may write each in six bytes


def image_under_test(stack: Stack, reference: str, image_id: str) -> ImageUnderTest:
    """An engine knows one digest of an image. A build's record or its registry gives the others."""
    digest = parse_reference(reference).digest
    image = ImageUnderTest(reference=reference, id=image_id, digest=digest)
    known: Build | Identity | None
    known = next((build for build in builds_of(stack) if image_id in build.digests), None)
    if known := known or _in_registry(image, stack.arch):
        digests = {"digest": known.digest, "config_digest": known.config_digest}
        return image.model_copy(update=digests)
    return image


def _in_registry(image: ImageUnderTest, arch: str) -> Identity | None:
    reference = parse_reference(image.reference)
    if not reference.host:
        return None  # It may be a local name, which is not for Docker Hub to know.
    try:
        found = Repository(reference).image_at(reference.version, arch)
    except Unavailable:
        return None  # The gate holds the stack if this image fails.
    return found if found and image.id in found else None  # A tag may have moved since the pull.


def _within_a_file(checks: Sequence[Check]) -> Sequence[Check]:
    """A result that is too large could not be read again, so very long logs lose their start."""
    if sum(len(check.log or "") for check in checks) <= _MOST_OF_LOGS:
        return checks
    share = _MOST_OF_LOGS // len(checks)
    return [check.model_copy(update={"log": check.log and check.log[-share:]}) for check in checks]


@dataclass(frozen=True)
class Recorder:
    stack: Stack
    lock: Lock
    report: Report
    runner: Runner
    image: ImageUnderTest | None
    built: Wheel | None
    in_job: bool = False
    rungs: Sequence[Rung] = RUNGS  # those that were asked for
    is_emulated: bool = False

    def save(self, targets: Sequence[Target], probed: Mapping[str, Probed]) -> list[Cell]:
        audits = self._audits()
        cells = [self._cell(target, audits[target.name], probed[target.name]) for target in targets]
        for cell in cells:
            save_cell(self.stack, cell)
        return cells

    def _audits(self) -> dict[str, Audited]:
        """Where this machine could not read a wheel, the audit that went with the build stands."""
        audits = audits_of(self.stack, self.lock, self.report)
        doubts = {finding.rule for finding in self.report.findings if finding.prevents_clear}
        if not (self.image and doubts == {UNREAD}):
            return audits
        for build in builds_of(self.stack):
            if build.digest != self.image.digest:
                continue
            for target in audits.keys() & build.audits.keys():
                earlier = build.audits[target]
                has_passed = combined(check.outcome for check in earlier.checks) == "pass"
                if has_passed and earlier.asked == audits[target].asked:
                    audits[target] = earlier
        return audits

    def _cell(self, target: Target, audited: Audited, probed: Probed) -> Cell:
        checks = [*audited.checks, *_within_a_file(probed.checks)]
        by_rung = {rung: self._checks_of(rung, checks, probed) for rung in rungs_of(target)}
        machine = os.environ.get("RUNNER_NAME") or socket.gethostname()
        known = probed.known
        return Cell(
            stack=self.stack.name,
            target=target.name,
            runner=self.runner,
            in_job=self.in_job,
            emulated=self.is_emulated or None,
            machine=None if self.in_job else machine,
            lock=self.lock.checksum,
            asked=audited.asked,
            built_wheel=self.built.sha256 if self.built else None,
            image=self.image,
            wheels_verified=audited.wheels_verified,
            oldest_driver=audited.oldest_driver,
            backend=known.backend or audited.backend,
            also_uses=known.also_uses,
            hardware=known.hardware and Hardware(**vars(known.hardware), library=known.cpu_library),
            virtual_card=known.virtual_card and Hardware(**vars(known.virtual_card)),
            rungs={rung: combined(c.outcome for c in checks) for rung, checks in by_rung.items()},
            checks=tuple(check for checks in by_rung.values() for check in checks),
        )

    def _checks_of(self, rung: Rung, checks: Sequence[Check], probed: Probed) -> list[Check]:
        if own := [check for check in checks if check.rung == rung]:
            return own
        if rung not in self.rungs:
            detail = "it was not asked for."
        elif rung == "launch" and probed.known.hardware:
            detail = "not needed: the forward rung ran on a real card."
        else:
            detail = "needs the image, and none was run."
        return [Check(rung=rung, name=rung, outcome="not-run", detail=detail)]
