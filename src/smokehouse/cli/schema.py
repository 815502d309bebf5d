import argparse
import json

from smokehouse.cli.terminal import Terminal
from smokehouse.matrix.schema import json_schema


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments of its own."""


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    terminal.answer["schema"] = json_schema()
    terminal.say(json.dumps(json_schema(), indent=2))
    return 0
