"""Smoke tests in a cluster: emit a Job for each cell, and collect its log into a result."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import BadInput, suggest
from smokehouse.hardware.targets import Target
from smokehouse.image.source_records import wheel_in
from smokehouse.lock.lockfile import Lock, current_lock
from smokehouse.matrix.stack import Matrix, Selection, Stack
from smokehouse.oci.registry import Repository
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.results.audit_rung import expectations_checksum
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import Cell, Rung, rungs_up_to
from smokehouse.run.plan import Conditions, plan_for
from smokehouse.run.protocol import HEADER
from smokehouse.run.runners import observations_in, probed
from smokehouse.run.runners.kubernetes import MODELS_HINT, Header, Nodes, job_for
from smokehouse.smoke.record import Recorder, image_under_test
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources

MAX_LOG_BYTES = 2**28


def image_by_digest(stack: Stack, lock: Lock, named: str | None) -> str:
    """A tag could move between the Job's emission and its run, so the Job never names one."""
    if named:
        reference = parse_reference(named)
        digest = reference.digest or Repository(reference).digest_of(reference.version)
        return f"{reference.name}@{digest}"
    for build in builds_of(stack):
        if build.repository and build.lock == lock.checksum:
            return f"{build.repository}@{build.digest}"
    message = f"no image of {stack.name}'s lock is known to be in a registry."
    fix = f"run `smokehouse build {stack.name} --push`, or name one with --image."
    raise BadInput(message, fix)


@dataclass(frozen=True)
class JobWriter:
    sources: Sources
    image: str | None  # None for the last that was pushed
    deadline: float | None
    nodes: Nodes
    models_claim: str | None
    progress: Progress
    up_to: Rung = "forward"

    def jobs(self, selection: Selection) -> list[dict[str, Any]]:
        if self.nodes.selector and len({(s.arch, t) for s, own in selection for t in own}) > 1:
            raise BadInput("--node-selector names one kind of node.", "select one target.")
        return [job for stack, targets in selection for job in self._jobs_of(stack, targets)]

    def _jobs_of(self, stack: Stack, targets: Sequence[Target]) -> Iterator[dict[str, Any]]:
        lock = current_lock(stack)
        image = image_by_digest(stack, lock, self.image)
        reference = parse_reference(image)
        built, catalog = wheel_in(stack, reference.digest), Catalog(stack, self.sources)
        report = audit_image(stack, lock, built, targets, catalog, self.progress)
        rungs = rungs_up_to(self.up_to)
        conditions = Conditions(report, True, self.deadline, models_hint=MODELS_HINT, rungs=rungs)
        if stack.template:  # which may have changed the entrypoint
            registry = Repository(reference)
            own = registry.image_at(reference.version, stack.arch)
            config = registry.config_of(own.digest if own else reference.version)["config"]
            conditions = replace(conditions, entrypoint=config.get("Entrypoint") or [])
        for target in targets:
            asked = expectations_checksum(stack, lock, target)
            header = Header(
                stack=stack.name, target=target.name, image=image, asked=asked, up_to=self.up_to
            )
            plan = plan_for(stack, lock, [target], conditions)
            yield job_for(header, stack, plan, self.nodes, self.models_claim)


def _runs(log: str, place: str) -> Iterator[tuple[Header, str]]:
    """Several Jobs' logs may follow each other in one file."""
    before, *runs = log.split(HEADER)
    fix = "save the whole output of `kubectl logs job/NAME`, as UTF-8."
    if not runs:
        cause = "it is UTF-16" if "\0" in before else "it has no Job's first line"
        raise BadInput(f"this is not a log of Smokehouse's probes: {cause}.", fix, place)
    for run in runs:
        try:
            header = Header.model_validate(json.JSONDecoder().raw_decode(run)[0])
            parse_reference(header.image)
        except (ValueError, RecursionError):
            raise BadInput("a Job's first line is damaged.", fix, place) from None
        yield header, run


def collect(
    log: str, place: str, matrix: Matrix, sources: Sources, progress: Progress
) -> Iterator[tuple[Stack, Cell]]:
    stacks = {stack.name: stack for stack in matrix.stacks}
    for header, output in list(_runs(log, place)):
        if not (stack := stacks.get(header.stack)):
            message = f"the matrix has no stack {header.stack}."
            raise BadInput(message, suggest(header.stack, stacks), place)
        lock, target = current_lock(stack), Target(header.target)
        asked = expectations_checksum(stack, lock, target)
        if target not in stack.targets or header.asked != asked:
            message = f"the matrix or the lock has changed {stack.name} on {target} since this Job."
            raise BadInput(message, "emit the Job and run it again.", place)
        digest = header.image.partition("@")[2]
        built = wheel_in(stack, digest)
        report = audit_image(stack, lock, built, [target], Catalog(stack, sources), progress)
        rungs = rungs_up_to(header.up_to)
        plan = plan_for(stack, lock, [target], Conditions(report, rungs=rungs))
        image = image_under_test(stack, header.image, digest)
        recorder = Recorder(
            stack, lock, report, "container", image, built, in_job=True, rungs=rungs
        )
        seen = observations_in(output.split("\n"), plan)
        yield stack, recorder.save([target], probed(plan, seen))[0]
