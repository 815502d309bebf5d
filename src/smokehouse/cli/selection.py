"""The cells of the matrix that a command's arguments name."""

import argparse
from pathlib import Path

from smokehouse.errors import BadInput, Unavailable, suggest
from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.stack import Matrix, Selection, Stack, select
from smokehouse.progress import Progress


def add_selection(parser: argparse.ArgumentParser) -> None:
    text = "stack names, globs and targets; none means all"
    parser.add_argument("select", nargs="*", metavar="SELECT", help=text)


def selected(options: argparse.Namespace) -> tuple[Matrix, Selection]:
    matrix = read_matrix(Path(options.matrix))
    return matrix, select(matrix, options.select)


def selected_images(options: argparse.Namespace, progress: Progress) -> tuple[Matrix, Selection]:
    """Without the stacks that can only be locked and audited."""
    matrix, selection = selected(options)
    buildable = [(stack, targets) for stack, targets in selection if stack.can_be_built]
    for stack in (stack for stack, _ in selection if not stack.can_be_built):
        message = f"{stack.name} is for {stack.arch}, for which no image can be built or run yet."
        if not buildable:
            raise Unavailable(message, "use `lock` and `audit`, which do judge it.", stack.where())
        progress.note(f"{message} It is left out.")
    return matrix, buildable


def one_stack(options: argparse.Namespace) -> tuple[Matrix, Stack]:
    matrix = read_matrix(Path(options.matrix))
    for stack in matrix.stacks:
        if stack.name.lower() == options.stack.lower():
            return matrix, stack
    fix = suggest(options.stack, (stack.name for stack in matrix.stacks))
    raise BadInput(f"there is no stack `{options.stack}`.", fix)
