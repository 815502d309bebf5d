import argparse
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml

from smokehouse.cli.build import add_build_options, build_options
from smokehouse.cli.options import cards, image_name, seconds
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import EXIT_CODES, MARKS, Terminal, worst
from smokehouse.errors import BadInput, Unavailable
from smokehouse.matrix.stack import Matrix, Selection, Stack
from smokehouse.results import results_folder
from smokehouse.results.cells import RUNGS, Cell, Check, Rung, rungs_up_to
from smokehouse.results.signatures import check_signing
from smokehouse.run.runners.kubernetes import Nodes
from smokehouse.smoke import cluster
from smokehouse.smoke.stack_test import StackTest, choose_engine
from smokehouse.wheels.sources import read_sources

Smoked = Iterator[tuple[Stack, Sequence[Cell]]]
_LIMIT = ("!", "yellow")
_PLACES = {"container": "a container", "venv": "a virtual environment"}


def _label(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([\w./-]+)=([\w.-]*)", text, re.ASCII)):
        raise argparse.ArgumentTypeError("write a node's label as KEY=VALUE")
    return found[1], found[2]


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add = parser.add_argument
    add("--runner", choices=("container", "venv"), help="default: a container if an engine answers")
    add("--image", type=image_name, metavar="REF", help="probe this; build nothing")
    add("--require", choices=RUNGS, default="import", help="exit 3 unless this rung was run")
    add("--up-to", choices=RUNGS[1:], default="forward", help="run no higher rung")
    add("--deadline", type=seconds, metavar="SECONDS", help="for a probe that makes no progress")
    add("--minutes", type=seconds, metavar="M", help="stop then, and keep the checks that ended")
    add("--push-caches", action="store_true", help="keep what is compiled in the registry")
    add("--gpu", type=cards, default=[], metavar="CARDS", help="such as 1 or 2,3; default: all")
    add_build_options(parser)
    group = parser.add_argument_group("in Kubernetes")
    either, repeated = group.add_mutually_exclusive_group(), {"action": "append", "default": []}
    either.add_argument("--emit-job", action="store_true", help="print a Job for each cell")
    either.add_argument("--collect", metavar="LOG", help="read a Job's log, or -", **repeated)  # type: ignore[arg-type]
    group.add_argument("--node-selector", type=_label, metavar="KEY=VALUE", **repeated)  # type: ignore[arg-type]
    text = "the key of a taint that the nodes have; repeat it"
    group.add_argument("--tolerate", metavar="KEY", help=text, **repeated)  # type: ignore[arg-type]
    group.add_argument("--runtime-class", metavar="NAME", help="such as nvidia")
    group.add_argument("--models-claim", metavar="NAME", help="the volume claim that has `models`")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    if options.image and len({stack.tag for stack, _ in selection}) > 1:
        raise BadInput("--image is one stack's, and several are selected.", "name that stack.")
    if options.collect and (options.select or options.image):
        fix = "give --collect once for each log, alone."
        raise BadInput("a log names its own cell and image.", fix)
    if options.require not in rungs_up_to(options.up_to):
        message = f"--require {options.require} is above --up-to {options.up_to}."
        raise BadInput(message, "raise --up-to, or leave it out.")
    if (options.emit_job or options.collect) and (options.minutes or options.push_caches):
        raise BadInput("--minutes and --push-caches are for a run on this machine.", "omit them.")
    if options.emit_job:
        return _emit(options, matrix, selection, terminal)
    for flag in ("node-selector", "models-claim", "tolerate", "runtime-class"):
        if getattr(options, flag.replace("-", "_")):
            raise BadInput(f"--{flag} shapes a Job.", "add --emit-job.")
    check_signing(matrix.sign, terminal)
    exit_codes: list[int] = []
    terminal.answer["cells"] = []
    hidden: Any = {"format": True, "checks": {"__all__": {"log"}}}
    smoked = _collect if options.collect else _run_here
    for stack, cells in smoked(options, matrix, selection, terminal):
        terminal.answer["cells"] += [cell.model_dump(mode="json", exclude=hidden) for cell in cells]
        codes = [EXIT_CODES[cell.outcome(options.require)] for cell in cells]
        show_cells(cells, options.require, terminal)
        if any(codes):
            terminal.say(f"  Logs are in {results_folder(stack)}.")
        exit_codes += codes
    if worst(exit_codes) == Unavailable.exit_code:
        terminal.note(f"The {options.require} rung is required, and was not run for every cell.")
    return worst(exit_codes)


def _run_here(
    options: argparse.Namespace, matrix: Matrix, selection: Selection, terminal: Terminal
) -> Smoked:
    given = {"--image": options.image, "--gpu": options.gpu, "--push-caches": options.push_caches}
    flag = next(filter(given.get, given), None)
    has_registry = matrix.chosen_registry or (options.push_caches and not options.image)
    test = StackTest(
        engine=choose_engine(options.runner, flag, terminal),
        sources=read_sources(matrix.file.parent),
        options=build_options(options, matrix),
        progress=terminal,
        image=options.image,
        deadline=options.deadline,
        gpus=options.gpu,
        rungs=rungs_up_to(options.up_to),
        ends_at=options.minutes and time.time() + 60 * options.minutes,
        registry=matrix.repository() if has_registry else None,
        pushes_caches=options.push_caches,
    )
    return test.run_all(selection)


def _collect(
    options: argparse.Namespace, matrix: Matrix, _: Selection, terminal: Terminal
) -> Smoked:
    sources = read_sources(matrix.file.parent)
    for name in options.collect:
        if name != "-" and (Path(name).is_dir() or not Path(name).exists()):
            fix = "save it with `kubectl logs job/NAME > FILE`."
            raise BadInput(f"there is no log {name}.", fix)
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as stream:
            data = stream.read(cluster.MAX_LOG_BYTES + 1)
        if len(data) > cluster.MAX_LOG_BYTES:
            message = f"the log is larger than {cluster.MAX_LOG_BYTES >> 20} MiB."
            raise BadInput(message, "give each Job's log as a file of its own.", name)
        for stack, cell in cluster.collect(
            data.decode(errors="replace"), name, matrix, sources, terminal
        ):
            yield stack, [cell]


def _emit(
    options: argparse.Namespace, matrix: Matrix, selection: Selection, terminal: Terminal
) -> int:
    writer = cluster.JobWriter(
        sources=read_sources(matrix.file.parent),
        image=options.image,
        deadline=options.deadline,
        nodes=Nodes(dict(options.node_selector), options.tolerate, options.runtime_class),
        models_claim=options.models_claim,
        progress=terminal,
        up_to=options.up_to,
    )
    jobs = writer.jobs(selection)
    terminal.answer["jobs"] = jobs
    terminal.write(yaml.safe_dump_all(jobs, sort_keys=False))
    return 0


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
        place += ", under emulation" if cell.emulated else ""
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
