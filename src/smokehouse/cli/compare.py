import argparse
from pathlib import Path

from smokehouse.adhoc.upgrade import compare, tables
from smokehouse.adhoc.upgrade.pairs import changed_stacks
from smokehouse.cli.findings import EXIT_CODES
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import Terminal, worst
from smokehouse.cli.upgrade import add_comparison, compared, write_markdown
from smokehouse.errors import BadInput
from smokehouse.matrix.read import read_matrix
from smokehouse.wheels.sources import read_sources


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="FOLDER", help="an earlier checkout")
    add_selection(parser)
    add_comparison(parser)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    terminal.answer["stacks"] = answers = []
    if not options.base.is_dir():
        raise BadInput(f"there is no folder {options.base}.", "name an earlier checkout.")
    try:
        base = read_matrix(options.base / matrix.file.name)
    except BadInput as error:  # The change may be what adds it, or mends it.
        terminal.note(f"There is nothing to compare with: {error.message}")
        return 0
    sources = read_sources(matrix.file.parent)
    for pair in changed_stacks(base, matrix, [stack for stack, _ in selection], terminal):
        sides = compare.sides_of(pair, sources, terminal)
        answers.append(compared(sides, sources, options, terminal))
    if not answers:
        terminal.say("No stack that could be compared has changed.")
    write_markdown("\n".join(map(tables.as_markdown, answers)), options)
    return worst([EXIT_CODES[answer["verdict"]] for answer in answers])
