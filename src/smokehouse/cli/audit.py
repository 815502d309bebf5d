import argparse

from smokehouse.cli.findings import EXIT_CODES, show_report
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import Terminal
from smokehouse.image.audit import UNBUILT, audit_stacks, overall_verdict
from smokehouse.wheels.sources import read_sources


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
