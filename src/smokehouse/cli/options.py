"""Arguments that several subcommands share."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.select import Selection, select
from smokehouse.matrix.stack import Matrix


def seconds(text: str) -> float:
    if not (0 < float(text) < math.inf):
        raise ValueError(text)
    return min(float(text), 86_400)


def cards(text: str) -> list[str]:
    if not re.fullmatch(r"(\d+|(GPU|MIG)-[\w/-]+)(,(\d+|(GPU|MIG)-[\w/-]+))*", text):
        raise argparse.ArgumentTypeError("give indexes or UUIDs as `nvidia-smi -L` lists them")
    return text.split(",")


def add_selection(parser: argparse.ArgumentParser) -> None:
    text = "stack names, globs and targets; none means all"
    parser.add_argument("select", nargs="*", metavar="SELECT", help=text)


def selected(options: argparse.Namespace) -> tuple[Matrix, Selection]:
    matrix = read_matrix(Path(options.matrix))
    return matrix, select(matrix, options.select)


def add_fleet(parser: argparse.ArgumentParser) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--target", metavar="T", help="such as t4 or sm90; repeat it", **repeated)
    parser.add_argument("--driver", metavar="V", help="the oldest NVIDIA driver, such as 550")
    parser.add_argument("--backend", metavar="B", help="one that must work; repeat it", **repeated)
    parser.add_argument("--python", help="default: one that the wheels support, 3.12 first")
