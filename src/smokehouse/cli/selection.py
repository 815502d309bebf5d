"""The cells of the matrix that a command's arguments name."""

import argparse
from pathlib import Path

from smokehouse.errors import BadInput, suggest
from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.stack import Matrix, Selection, Stack, select


def add_selection(parser: argparse.ArgumentParser) -> None:
    text = "stack names, globs, targets and processors; none means all"
    parser.add_argument("select", nargs="*", metavar="SELECT", help=text)


def selected(options: argparse.Namespace) -> tuple[Matrix, Selection]:
    matrix = read_matrix(Path(options.matrix))
    return matrix, select(matrix, options.select)


def selected_releases(options: argparse.Namespace) -> tuple[Matrix, list[list[Stack]]]:
    """The stacks under each tag. One tag serves all their targets, whichever were selected."""
    matrix, selection = selected(options)
    by_tag = {stack.tag: matrix.released_with(stack) for stack, _ in selection}
    return matrix, list(by_tag.values())


def one_entry(options: argparse.Namespace) -> tuple[Matrix, list[Stack]]:
    """A stack, with any that is released under the same tag."""
    matrix = read_matrix(Path(options.matrix))
    for stack in matrix.stacks:
        if stack.name.lower() == options.stack.lower():
            return matrix, matrix.released_with(stack)
    fix = suggest(options.stack, (stack.name for stack in matrix.stacks))
    raise BadInput(f"there is no stack `{options.stack}`.", fix)
