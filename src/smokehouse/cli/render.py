import argparse

from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import Terminal
from smokehouse.errors import Broken
from smokehouse.image.context import context_of, stray_folders
from smokehouse.lock.lockfile import current_lock


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail on drift")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    contexts = [context_of(stack, current_lock(stack)) for stack, _ in selection]
    changed = []
    for context in contexts:
        names = context.drift() if options.check else context.write()
        changed += [str(context.folder / name) for name in names]
    terminal.answer["files"] = changed
    for folder in stray_folders(matrix):
        terminal.note(f"{folder} belongs to no stack of {matrix.file}.")
    if changed and options.check:
        listing = "".join(f"\n  {path}" for path in changed)
        raise Broken(f"generated files have drifted:{listing}", "run `smokehouse render`.")
    terminal.say("\n".join(f"updated {path}" for path in changed) or "Everything is up to date.")
    return 0
