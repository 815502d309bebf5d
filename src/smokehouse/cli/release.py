import argparse
from itertools import zip_longest

from smokehouse.cli.selection import add_selection, selected_releases
from smokehouse.cli.terminal import MARKS, Terminal, worst
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.release.gate import Candidate
from smokehouse.release.publish import Publisher, entry_of_release
from smokehouse.release.records import record_of
from smokehouse.results.releases import Release, save_release


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--dry-run", action="store_true", help="judge, and move no tag")
    text = "exit 0 for a stack that got only its candidate tag"
    parser.add_argument("--allow-candidates", action="store_true", help=text)
    text = "move a stack's tag back to an earlier release, or to `previous`"
    parser.add_argument("--to", metavar="TAG", help=text)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, entries = selected_releases(options)
    publisher = Publisher(matrix.repository(), options.dry_run, matrix.vulnerabilities)
    tag = options.to and options.to.rpartition(":")[2]
    if tag and tag.lower() == "previous":
        if len(entries) > 1:
            raise BadInput("--to previous is for one stack, and several are selected.", "name it.")
        tag = publisher.history(entries[0][0].tag).previous()
    if tag is not None:
        entries = [entry_of_release(tag, entries)]
    exit_codes = []
    terminal.answer["releases"] = []
    for stacks in entries:
        candidates: list[Candidate] = []
        try:
            if tag:
                release = publisher.roll_back(stacks[0].tag, tag)
            else:
                release, candidates = publisher.release(stacks)
        except SmokehouseError as error:
            exit_codes.append(terminal.error(error))
            continue
        hidden = {"format", "contents", "previous", "earlier", "other_reasons", "serving_list"}
        terminal.answer["releases"].append(release.model_dump(mode="json", exclude=hidden))
        _show(release, terminal)
        for stack, candidate in zip_longest(stacks, candidates) if not options.dry_run else ():
            save_release(stack, record_of(release, stack, candidate, publisher))
        if release.reasons and not (release.candidate and options.allow_candidates):
            exit_codes.append((Broken if release.is_broken else Unavailable).exit_code)
    return worst(exit_codes)


def _show(release: Release, terminal: Terminal) -> None:
    mark = MARKS["pass"]
    if release.reasons:
        mark = MARKS["fail" if release.is_broken else "not-run"]
    terminal.say(mark, (f" {release.stack}", "bold"), f" {release.status.replace('-', ' ')}")
    if release.tag and not release.reasons:
        terminal.say(f"  {release.repository}:{release.tag}\n  {release.digest}")
    if release.candidate:
        name = f"{release.repository}:{release.candidate}"
        terminal.say(f"  It passed all that could run, so it is a candidate: {name}")
    for reason in release.reasons:
        terminal.paragraph(reason, 4, first=(f"  {mark[0]}", mark[1]))
    for note in release.notes if not release.reasons else ():
        terminal.paragraph(note, 4, first=("  !", "yellow"))
