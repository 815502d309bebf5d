import argparse
from dataclasses import asdict

from smokehouse.cli.selection import add_selection, selected_images
from smokehouse.cli.terminal import EXIT_CODES, MARKS, Terminal, worst
from smokehouse.errors import SmokehouseError
from smokehouse.matrix.schema import Vulnerabilities
from smokehouse.nightly.github import add_to_summary
from smokehouse.release.formats import markdown_text
from smokehouse.release.publish import Publisher
from smokehouse.release.scan import Scan, scan


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected_images(options, terminal)
    publisher, exit_codes = Publisher(matrix.repository(), dry_run=True), []
    terminal.answer["scans"] = []
    for stack, _ in selection:
        try:
            if not (digest := publisher.serving(stack)):
                terminal.say(f"  {stack.name} has no release.")
                continue
            found = Scan(trouble="its release has no SBOM in the registry.")
            if sbom := publisher.sbom_at(stack.name, digest):
                found = scan(sbom, matrix.vulnerabilities or Vulnerabilities())
        except SmokehouseError as error:
            exit_codes.append(terminal.error(error))
            continue
        terminal.answer["scans"].append({"stack": stack.name, "digest": digest, **asdict(found)})
        exit_codes.append(EXIT_CODES[found.outcome])
        _show(f"The released {stack.name}", found, terminal)
    return worst(exit_codes)


def _show(title: str, found: Scan, terminal: Terminal) -> None:
    terminal.say(MARKS[found.outcome], (f" {title}", "bold"))
    for line in (*found.reasons, *found.notes):
        terminal.paragraph(line, 4)
    listed = "".join(f"- {markdown_text(reason)}\n" for reason in found.reasons)
    add_to_summary(lambda: f"### {markdown_text(title)}\n\n{listed}\n" if listed else "")
