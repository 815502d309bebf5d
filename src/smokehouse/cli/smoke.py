import argparse
import math
from collections.abc import Sequence
from typing import Any

from smokehouse.cli.build import add_build_options, build_options, image_name
from smokehouse.cli.options import add_selection, selected
from smokehouse.cli.terminal import MARKS, Terminal, worst
from smokehouse.errors import BadInput, Broken, Unavailable
from smokehouse.image.context import current_context
from smokehouse.lock.lockfile import current_lock
from smokehouse.oci.engine import Engine, NoEngine
from smokehouse.results import results_folder
from smokehouse.results.cells import RUNGS, Cell, Check, Outcome, Rung, combined
from smokehouse.smoke.climb import NOT_BUILT, Climber
from smokehouse.smoke.import_rung import DEADLINE
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources


def seconds(text: str) -> float:
    if not (0 < float(text) < math.inf):
        raise ValueError(text)
    return min(float(text), 86_400)


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--runner", choices=("container", "venv"), help="default: a container if an engine answers"
    )
    parser.add_argument("--image", type=image_name, metavar="REF", help="probe this; build nothing")
    parser.add_argument(
        "--require", choices=RUNGS, default="import", help="exit 3 unless this rung was run"
    )
    parser.add_argument(
        "--deadline", type=seconds, default=DEADLINE, metavar="SECONDS", help="for each probe"
    )
    add_build_options(parser)


def _engine(options: argparse.Namespace, terminal: Terminal) -> Engine | None:
    if options.runner == "venv":
        if options.image:
            raise BadInput("--image needs a container.", "leave out `--runner venv`.")
        return None
    try:
        return Engine()
    except NoEngine as absence:
        if options.runner or options.image:
            raise
        terminal.note(
            f"Using a virtual environment, since {absence.message} "
            "That proves the locked wheels, not an image."
        )
        return None


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    if options.image and len(selection) > 1:
        raise BadInput("--image is one stack's, and several are selected.", "name that stack.")
    locked = [(stack, current_lock(stack), targets) for stack, targets in selection]
    sources = read_sources(matrix.file.parent)
    engine = _engine(options, terminal)
    for stack, lock, _ in locked if engine and not options.image else ():
        current_context(stack, lock)  # Drift is refused before the first long build.
    climber = Climber(engine, build_options(options), options.image, options.deadline, terminal)
    exit_codes: list[int] = []
    terminal.answer["cells"] = []
    hidden: Any = {"format": True, "checks": {"__all__": {"log"}}}
    for stack, lock, targets in locked:
        cells = climber.climb(Catalog(stack, sources), lock, targets)
        terminal.answer["cells"] += [cell.model_dump(mode="json", exclude=hidden) for cell in cells]
        exit_codes += (_exit_code(cell, options.require) for cell in cells)
        _show(cells, terminal)
        if any(_reached(cell, "import") != "pass" for cell in cells):
            terminal.say(f"  Logs are in {results_folder(stack)}.")
    if worst(exit_codes) == Unavailable.exit_code:
        terminal.note(f"The {options.require} rung is required, and was not run for every cell.")
    return worst(exit_codes)


def _exit_code(cell: Cell, required: Rung) -> int:
    if "fail" in cell.rungs.values():
        return Broken.exit_code
    return 0 if _reached(cell, required) == "pass" else Unavailable.exit_code


def _reached(cell: Cell, rung: Rung) -> Outcome:
    """Rungs are cumulative."""
    return combined(
        cell.rungs[each] for each in RUNGS[: RUNGS.index(rung) + 1] if each in cell.rungs
    )


def _show(cells: Sequence[Cell], terminal: Terminal) -> None:
    """Targets with the same answers are shown once."""
    groups: dict[tuple[Check, ...], list[Cell]] = {}
    for cell in cells:
        plain = (c.model_copy(update={"seconds": None, "log": None}) for c in cell.checks)
        groups.setdefault(tuple(c for c in plain if c.detail != NOT_BUILT), []).append(cell)
    for checks, (cell, *others) in groups.items():
        targets = ", ".join(each.target for each in (cell, *others))
        place = "a container" if cell.runner == "container" else "a virtual environment"
        title = f" {cell.stack} on {targets}"
        terminal.say(MARKS[_reached(cell, "import")], (title, "bold"), f", in {place}")
        rungs = ((f"  {rung} {outcome}", MARKS[outcome][1]) for rung, outcome in cell.rungs.items())
        terminal.say(*rungs)
        indent = 6 + max(len(check.name) for check in checks)
        for check in checks:
            mark, colour = MARKS[check.outcome]
            text = check.detail + (f"\nFix: {check.fix}" if check.fix else "")
            terminal.paragraph(text, indent, first=(f"  {mark} {check.name}", colour))
