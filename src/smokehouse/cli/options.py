"""Arguments that several subcommands share."""

import argparse
from pathlib import Path

from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.select import Selection, select
from smokehouse.matrix.stack import Matrix


def add_selection(parser: argparse.ArgumentParser) -> None:
    text = "stack names, globs and targets; none means all"
    parser.add_argument("select", nargs="*", metavar="SELECT", help=text)


def selected(options: argparse.Namespace) -> tuple[Matrix, Selection]:
    matrix = read_matrix(Path(options.matrix))
    return matrix, select(matrix, options.select)
