import argparse
from collections.abc import Iterator, Sequence

from smokehouse.audit.findings import Report, Verdict, verdict_of
from smokehouse.cli.findings import EXIT_CODES, show_report
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import Terminal
from smokehouse.engines.vllm.audit import audit_image
from smokehouse.image.source_records import last_built
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Selection, Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources, read_sources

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


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    text = "pass over a stack whose source this machine has not built"
    parser.add_argument("--skip-unbuilt", action="store_true", help=text)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    sources = read_sources(matrix.file.parent)
    reports = []
    terminal.answer |= {"stacks": [], "skipped": []}
    for stack, report in audit_stacks(selection, sources, options.skip_unbuilt, terminal):
        if report:
            show_report(stack.name, report, terminal)
            terminal.answer["stacks"].append({"stack": stack.name, **report.to_json()})
            reports.append(report)
        else:
            terminal.note(f"{stack.name} is not audited: {UNBUILT}.")
            terminal.answer["skipped"].append({"stack": stack.name, "reason": UNBUILT})
    terminal.answer["verdict"] = verdict = overall_verdict(reports)
    if not reports:
        terminal.say("Nothing was audited, so the verdict is unknown.")
        return 0  # Workflows rely on a skipped stack not failing their step.
    return EXIT_CODES[verdict]
