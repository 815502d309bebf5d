import argparse
from collections.abc import Iterator
from dataclasses import asdict

from smokehouse.cli.selection import add_selection, selected_releases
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
    matrix, entries = selected_releases(options)
    publisher, exit_codes = Publisher(matrix.repository(), dry_run=True), []
    policy = matrix.vulnerabilities or Vulnerabilities()
    terminal.answer["scans"] = []
    for name in (stacks[0].tag for stacks in entries):
        try:
            scans = list(_scans_of(name, publisher, policy))
        except SmokehouseError as error:
            exit_codes.append(terminal.error(error))
            continue
        if not scans:
            terminal.say(f"  {name} has no release.")
        for arch, digest, found in scans:
            said = {"stack": name, "arch": arch, "digest": digest, **asdict(found)}
            terminal.answer["scans"].append(said)
            exit_codes.append(EXIT_CODES[found.outcome])
            _show(f"The released {name}" + (f" for {arch}" if scans[1:] else ""), found, terminal)
    return worst(exit_codes)


def _scans_of(
    name: str, publisher: Publisher, policy: Vulnerabilities
) -> Iterator[tuple[str, str, Scan]]:
    """Of each image that the tag serves, with its processor and its digest."""
    history = publisher.history(name)
    tag = history.tag_of(history.serving)
    images = publisher.registry.images_at(name)
    if history.serving and not images:
        yield "unknown", history.serving, Scan(trouble="its tag names no image.")
    for arch, image in images.items():
        sbom = history.sbom_of(tag, arch) if tag else None
        found = (
            scan(sbom, policy) if sbom else Scan(trouble="its release has no SBOM in the registry.")
        )
        yield arch, image.digest, found


def _show(title: str, found: Scan, terminal: Terminal) -> None:
    terminal.say(MARKS[found.outcome], (f" {title}", "bold"))
    for line in (*found.reasons, *found.notes):
        terminal.paragraph(line, 4)
    listed = "".join(f"- {markdown_text(reason)}\n" for reason in found.reasons)
    add_to_summary(lambda: f"### {markdown_text(title)}\n\n{listed}\n" if listed else "")
