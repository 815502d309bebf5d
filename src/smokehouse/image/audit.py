"""Audit the selected stacks as this machine would build them. It takes no engine."""

from collections.abc import Iterator, Sequence

from smokehouse.audit.findings import Report, Verdict, verdict_of
from smokehouse.engines.vllm.audit import audit_image
from smokehouse.image.source_records import last_built
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.select import Selection
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources

UNBUILT = "its source is not built here"


def audit_stacks(
    selection: Selection, sources: Sources, skip_unbuilt: bool, progress: Progress
) -> Iterator[tuple[Stack, Report | None]]:
    """A stack that was skipped has no report."""
    locked = [(stack, current_lock(stack), targets) for stack, targets in selection]
    for stack, lock, targets in locked:
        built = last_built(stack, lock)
        if lock.source and not built and skip_unbuilt:
            yield stack, None
        else:
            catalog = Catalog(stack, sources)
            yield stack, audit_image(stack, lock, built, targets, catalog, progress)


def overall_verdict(reports: Sequence[Report]) -> Verdict:
    """Of the stacks that were audited. With none, nothing is known."""
    if not reports:
        return "unknown"
    return verdict_of(finding for report in reports for finding in report.findings)
