import argparse

from smokehouse.cli.terminal import MARKS, Terminal
from smokehouse.errors import Unavailable
from smokehouse.matrix.read import read_matrix
from smokehouse.nightly.doctor import Doctor

_MARKS = {"fine": MARKS["pass"], "limited": ("!", "yellow"), "lacking": MARKS["fail"]}


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    checks = terminal.answer["checks"] = []
    for found in Doctor(read_matrix(options.matrix)).diagnoses():
        checks.append(found._asdict())
        mark, colour = _MARKS[found.state]
        text = found.detail + (f"\nFix: {found.fix}" if found.fix else "")
        terminal.paragraph(text, 13, first=(f"{mark} {found.subject}", colour))
    return Unavailable.exit_code if any(check["state"] == "lacking" for check in checks) else 0
