import argparse
from pathlib import Path

from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import MARKS, Terminal
from smokehouse.errors import Broken
from smokehouse.files import write_text
from smokehouse.nightly.github import add_to_summary
from smokehouse.release import formats
from smokehouse.release.grid import Grid, Row, grid_of

_WRITERS = {"html": formats.as_html, "junit": formats.as_junit, "markdown": formats.as_markdown}


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    for name in _WRITERS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help="write it there too")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    grid = grid_of(selected(options)[1])
    for name, write in _WRITERS.items():
        if path := getattr(options, name):
            write_text(path, write(grid))
    add_to_summary(lambda: formats.as_markdown(grid))
    terminal.answer["stacks"] = formats.as_json(grid)
    terminal.say((grid.summary, "bold"))
    for row in grid.rows:
        _show_standing(row, terminal)
    terminal.say()
    _show_grid(grid, terminal)
    terminal.paragraph(formats.LEGEND, 0)
    return Broken.exit_code if grid.is_broken else 0


def _show_grid(grid: Grid, terminal: Terminal) -> None:
    """In bands of as many targets as the terminal is wide."""
    first, width = 2 + max(len("would release"), *(len(row.stack) for row in grid.rows)), 18
    count = max(1, (terminal.width - first) // width)
    for at in range(0, len(grid.targets), count):
        targets = grid.targets[at : at + count]
        columns = (f"{grid.card_of(t)[: width - len(t) - 2]} {t}".ljust(width) for t in targets)
        terminal.say(" " * first, ("".join(columns).rstrip(), "bold"))
        for row in grid.rows:
            cells = [row.cells.get(target) for target in targets]
            if not any(cells):
                continue
            labels = (
                (f"{s.climb} {s.label}".ljust(width), MARKS[s.outcome][1]) if s else " " * width
                for s in cells
            )
            terminal.say((row.stack.ljust(first), "bold"), *labels)
            facts = [
                [*formats.facts_of(grid_cell), "", ""] if grid_cell else ["", ""]
                for grid_cell in cells
            ]
            for line, title in enumerate(((row.digest or "")[7:19], formats.status_of(row))):
                if text := (
                    title.ljust(first) + "".join(each[line].ljust(width) for each in facts)
                ).rstrip():
                    terminal.say((text, "dim"))
        terminal.say()


def _show_standing(row: Row, terminal: Terminal) -> None:
    terminal.say((f"  {row.stack}", "bold"), f" {row.headline}.")
    for alarm in row.alarms:
        terminal.paragraph(formats.plain(alarm), 4, first=("  !", "bold red"))
    for remark in formats.essentials_of(row):
        terminal.paragraph(formats.plain(remark), 4)
