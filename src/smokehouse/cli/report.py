import argparse
from pathlib import Path

from smokehouse.cli.selection import add_selection, selected_images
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
    grid = grid_of(selected_images(options, terminal)[1])
    for name, write in _WRITERS.items():
        if path := getattr(options, name):
            write_text(path, write(grid))
    add_to_summary(lambda: formats.as_markdown(grid))
    terminal.answer["stacks"] = formats.as_json(grid)
    _show_grid(grid, terminal)
    for row in grid.rows:
        _show_causes(row, terminal)
    return Broken.exit_code if grid.is_broken else 0


def _show_grid(grid: Grid, terminal: Terminal) -> None:
    """In bands of as many targets as the terminal is wide."""
    first, width = 2 + max(len("would release"), *(len(row.stack) for row in grid.rows)), 13
    count = max(1, (terminal.width - first) // width)
    for at in range(0, len(grid.targets), count):
        targets = grid.targets[at : at + count]
        terminal.say(
            " " * first, ("".join(target.ljust(width) for target in targets).rstrip(), "bold")
        )
        for row in grid.rows:
            squares = [row.squares.get(target) for target in targets]
            if not any(squares):
                continue
            labels = (
                (f"{MARKS[s.outcome][0]} {s.label}".ljust(width), MARKS[s.outcome][1])
                if s
                else " " * width
                for s in squares
            )
            terminal.say((row.stack.ljust(first), "bold"), *labels)
            facts = [
                [*formats.facts_of(square), "", ""] if square else ["", ""] for square in squares
            ]
            for line, title in enumerate(((row.digest or "")[7:19], formats.status_of(row))):
                if text := (
                    title.ljust(first) + "".join(each[line].ljust(width) for each in facts)
                ).rstrip():
                    terminal.say((text, "dim"))
        terminal.say()


def _show_causes(row: Row, terminal: Terminal) -> None:
    for alarm in row.alarms:
        terminal.paragraph(f"{row.stack}: {formats.plain(alarm)}", 2, first=("!", "bold red"))
    shared: dict[tuple[str, str], list[str]] = {}
    for square in row.squares.values():
        for cause in (*square.causes, *filter(None, [square.aside])):
            shared.setdefault((square.outcome, cause), []).append(square.target)
    for (outcome, cause), targets in shared.items():
        terminal.paragraph(
            f"{row.stack} on {', '.join(targets)}: {formats.plain(cause)}", 2, first=MARKS[outcome]
        )
