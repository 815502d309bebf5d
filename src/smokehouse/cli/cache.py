import argparse

from smokehouse.cache import prune, usage
from smokehouse.cli.terminal import Terminal
from smokehouse.files import cache_folder
from smokehouse.progress import human_size


def days(text: str) -> float:
    if not 0 <= float(text) < 100_000:
        raise ValueError(text)
    return float(text)


def configure(parser: argparse.ArgumentParser) -> None:
    text = "delete what has gone unused for 30 days, or this many; 0 deletes all"
    parser.add_argument("--prune", type=days, nargs="?", const=30.0, metavar="DAYS", help=text)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    terminal.answer["folder"] = str(cache_folder())
    terminal.say((str(cache_folder()), "bold"))
    before = usage()
    if options.prune is not None:
        prune(options.prune)
    after = usage() if options.prune is not None else before
    terminal.answer["parts"] = [part._asdict() for part in after]
    for part in after:
        terminal.say(f"  {part.name:8}{human_size(part.bytes):>10}{part.entries:>7}  {part.holds}")
    if options.prune is not None:
        freed = sum(part.bytes for part in before) - sum(part.bytes for part in after)
        terminal.answer["freed"] = freed
        terminal.say(f"Freed {human_size(freed)}.")
    return 0
