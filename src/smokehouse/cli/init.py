import argparse
from pathlib import Path

from smokehouse.cli.terminal import Terminal
from smokehouse.matrix.starter import write_starter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, help="default: the matrix's folder")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    written = write_starter(options.folder or options.matrix.parent, options.matrix.name, terminal)
    for path in written:
        terminal.say(f"wrote {path}")
    terminal.answer["files"] = list(map(str, written))
    terminal.say("Next: edit the matrix, then run `smokehouse lock` and `smokehouse smoke`.")
    return 0
