"""Cells in the terminal."""

from collections.abc import Sequence

from smokehouse.cli.terminal import MARKS, Terminal
from smokehouse.results.cells import Cell, Check, Rung

_LIMIT = ("!", "yellow")
_PLACES = {"container": "a container", "venv": "a virtual environment"}


def show_cells(cells: Sequence[Cell], required: Rung, terminal: Terminal) -> None:
    """What all the cells of a stack share is shown once, with the first."""
    plain = [
        [check.model_copy(update={"seconds": None, "log": None}) for check in cell.checks]
        for cell in cells
    ]
    shared = set(plain[0]).intersection(*plain)
    indent = 6 + max(len(check.name) for checks in plain for check in checks)
    for cell, checks in zip(cells, plain, strict=True):
        outcome = cell.outcome(required)
        place = "a Job" if cell.in_job else _PLACES[cell.runner]
        terminal.say(MARKS[outcome], (f" {cell.stack} on {cell.target}", "bold"), f", in {place}")
        terminal.say(*((f"  {rung} {each}", MARKS[each][1]) for rung, each in cell.rungs.items()))
        for check in checks:
            if cell is cells[0] or check not in shared:
                _show_check(check, indent, terminal)
        if cell is not cells[0] and shared:
            terminal.say(f"  and {len(shared)} checks as on {cells[0].target}")


def _show_check(check: Check, indent: int, terminal: Terminal) -> None:
    mark, colour = _LIMIT if check.limit else MARKS[check.outcome]
    text = check.detail + (f"\nLimit: {check.limit}" if check.limit else "")
    text += f"\nFix: {check.fix}" if check.fix else ""
    terminal.paragraph(text, indent, first=(f"  {mark} {check.name}", colour))
