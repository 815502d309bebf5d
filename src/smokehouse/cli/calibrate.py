import argparse
from dataclasses import asdict

from smokehouse.cli.options import cards, image_name
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import EXIT_CODES, MARKS, Terminal, worst
from smokehouse.errors import BadInput, Unavailable
from smokehouse.image.build import local_name
from smokehouse.oci.engine import Engine
from smokehouse.oci.loading import image_for
from smokehouse.smoke.calibrate import calibrate
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add = parser.add_argument
    add("--image", type=image_name, metavar="REF", help="default: the last one built here")
    add("--gpu", type=cards, default=[], metavar="CARDS", help="such as 1; default: all")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    cells = [(stack, target) for stack, targets in selection for target in targets]
    if len(cells) != 1 or not cells[0][1].is_gpu:
        fix = "name a CUDA stack, and the target of this machine's card."
        raise BadInput("calibration is of one GPU cell.", fix)
    stack, target = cells[0]
    engine = Engine()
    if not (options.image or engine.image_id(local_name(stack))):
        message = f"the engine has no image of {stack.name}."
        fix = f"run `smokehouse build {stack.name}`, or name one with --image."
        raise Unavailable(message, fix)
    image_id = image_for(engine, options.image or local_name(stack), stack.arch, terminal)
    catalog = Catalog(stack, read_sources(matrix.file.parent))
    found = calibrate(engine, image_id, stack, target, options.gpu, catalog, terminal)

    rows = [asdict(each) | {"outcome": each.outcome} for each in found.comparisons]
    terminal.answer |= asdict(found) | {"comparisons": rows}
    agreed = sum(each.outcome == "pass" for each in found.comparisons)
    terminal.say(
        f"The {found.real_card} and a virtual {found.virtual_card}, with driver {found.driver}, "
        f"agree on {agreed} of {len(rows)} points."
    )
    for each in found.comparisons:
        if each.outcome != "pass":
            mark, colour = MARKS[each.outcome]
            text = f"real: {each.real or 'not run'}; virtual: {each.virtual or 'not run'}"
            terminal.say((f"  {mark} {each.subject}", colour))
            terminal.paragraph(f"{text}\n{each.detail}".strip(), 6)
    return worst([EXIT_CODES[each.outcome] for each in found.comparisons])
