import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from smokehouse.adhoc.upgrade import compare, propose, tables
from smokehouse.cli.build import add_system_options
from smokehouse.cli.findings import EXIT_CODES
from smokehouse.cli.selection import one_entry
from smokehouse.cli.terminal import Terminal, worst
from smokehouse.errors import BadInput, Unavailable
from smokehouse.files import write_bytes, write_text
from smokehouse.image.context import context_of
from smokehouse.image.request import Options
from smokehouse.image.sdist_builder import ContainerSdistBuilder
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.edit import with_settings
from smokehouse.matrix.stack import Stack
from smokehouse.nightly.github import add_to_summary
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources, read_sources


def add_comparison(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-run", action="store_true", help="audit, and serve no model")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write it there too")


def write_markdown(page: str, options: argparse.Namespace) -> None:
    if options.markdown:
        write_text(options.markdown, page)
    add_to_summary(lambda: page)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stack", metavar="STACK")
    add("--to", metavar="VERSION", help="of vLLM, or its wheel; default: the newest")
    add("--write", action="store_true", help="edit the matrix, and lock")
    add_comparison(parser)
    add_system_options(parser.add_argument_group("for a dependency that must be built"))


def _sides(
    stack: Stack, options: argparse.Namespace, terminal: Terminal
) -> tuple[compare.Side, compare.Side]:
    """Before and after."""
    lock, sources = current_lock(stack), read_sources(stack.matrix_file.parent)
    if lock.source:
        message = f"{stack.name} is built from source, so there is no wheel to compare."
        raise Unavailable(message, f"run `smokehouse canary {stack.name} --only newest`.")
    catalog = Catalog(stack, sources)
    builder = ContainerSdistBuilder(
        Options(options.base, options.apt_mirror, options.network), terminal
    )
    vllm = propose.wanted_vllm(stack, options.to, catalog)
    if not (vllm.file or options.to) and vllm.version == lock.vllm_version:
        terminal.note(f"{stack.name} has the newest vLLM already.")
    with terminal.step(f"Locking {stack.name} with {vllm}"):
        moved, new_lock = propose.proposed(stack, lock, vllm, catalog, builder)
    before, after = compare.sides_of([(stack, lock), (moved, new_lock)], sources, terminal)
    return before, compare.with_the_cuda_of_its_torch(after)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    """An entry with both processors has two locks, and they move together."""
    matrix, stacks = one_entry(options)
    original, sources = matrix.file.read_bytes(), read_sources(matrix.file.parent)
    pairs = [_sides(stack, options, terminal) for stack in stacks]
    settings, *others = (propose.settings_that_move(b.stack, a.stack, options.to) for b, a in pairs)
    if options.write and any(each != settings for each in others):
        message = f"the two images of {stacks[0].tag} need other pins, so nothing was written."
        raise BadInput(message, "compare them without --write, and make two stacks.")
    edited = with_settings(stacks[0], settings) if options.write else None  # It may be refused.
    answers = [compared(sides, sources, options, terminal) for sides in pairs]
    code = worst([EXIT_CODES[answer["verdict"]] for answer in answers])
    verdict = next(each["verdict"] for each in answers if EXIT_CODES[each["verdict"]] == code)
    terminal.answer |= answers[0] | {"verdict": verdict, "settings": settings}
    terminal.answer |= {"aarch64": answers[1]} if others else {}
    write_markdown("\n".join(map(tables.as_markdown, answers)), options)
    moves = ", ".join(f"`{key}: {value}`" for key, value in settings.items())
    if edited and matrix.file.read_bytes() != original:
        raise BadInput(
            "it was changed meanwhile, so nothing was written.", "try again.", matrix.file
        )
    if edited and settings:
        write_bytes(matrix.file, edited)
        for stack, (_, after) in zip(one_entry(options)[1], pairs, strict=True):
            context_of(stack, after.lock).write()
        terminal.say(f"Wrote {moves} into {matrix.file}, and locked.")
    elif settings:
        terminal.say(f"Nothing was changed. --write sets {moves}, and locks.")
    return code


def compared(
    sides: Sequence[compare.Side], sources: Sources, options: argparse.Namespace, terminal: Terminal
) -> dict[str, Any]:
    """Serves each side's models, and shows how the two differ."""
    if not options.no_run:
        for side in sides:
            compare.serve_models(side, sources, terminal)
    answer = compare.comparison(*sides)
    _show_comparison(answer, terminal)
    return answer


def _show_comparison(answer: dict[str, Any], terminal: Terminal) -> None:
    for title, (headings, *rows) in tables.tables_of(answer):
        table = Table(box=None, padding=(0, 1, 0, 2))
        for heading in headings:
            table.add_column(Text(heading), overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        terminal.say((title, "bold"))
        terminal.show(table)
        terminal.say()
    for remark in tables.remarks_of(answer):
        terminal.paragraph(remark, 2, first=("-", "dim"))
    terminal.say((tables.headline_of(answer), "bold"))
