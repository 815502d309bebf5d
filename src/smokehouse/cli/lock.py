import argparse

from smokehouse.cli.build import add_system_options
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import Terminal, worst
from smokehouse.errors import SmokehouseError
from smokehouse.image.context import context_of
from smokehouse.image.request import Options
from smokehouse.image.sdist_builder import ContainerSdistBuilder
from smokehouse.lock.changes import changes, remarks
from smokehouse.lock.lockfile import Lock, read_lock
from smokehouse.lock.update import Upgrade, updated_lock, upgrades_for
from smokehouse.matrix.stack import Stack
from smokehouse.progress import human_size
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--upgrade", action="store_true", help="move all that the matrix lets move")
    text = "move this package alone, past `as-of` if need be"
    parser.add_argument("--upgrade-package", action="append", default=[], metavar="NAME", help=text)
    parser.add_argument("--upgrade-system", action="store_true", help="move the base and apt alone")
    add_system_options(parser.add_argument_group("for a dependency that must be built"))


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    sources = read_sources(matrix.file.parent)
    stacks = [stack for stack, _ in selection]
    old_locks = list(map(read_lock, stacks))
    packages = frozenset(options.upgrade_package)
    asked = Upgrade(options.upgrade, packages, options.upgrade_system, options.base)
    upgrades = upgrades_for(old_locks, asked)
    system = Options(options.base, options.apt_mirror, options.network)
    sdist_builder = ContainerSdistBuilder(system, terminal)
    exit_codes = []
    terminal.answer["locks"] = []
    for stack, old, upgrade in zip(stacks, old_locks, upgrades, strict=True):
        try:
            with terminal.step(f"Locking {stack.name}"):
                new = updated_lock(stack, Catalog(stack, sources), old, upgrade, sdist_builder)
            context_of(stack, new).write()
        except SmokehouseError as error:
            exit_codes.append(terminal.error(error))
        else:
            _report(stack, old, new, upgrade, terminal)
    return worst(exit_codes)


def _report(
    stack: Stack, old: Lock | None, new: Lock, upgrade: Upgrade, terminal: Terminal
) -> None:
    moved = changes(old, new) if old else []
    terminal.answer["locks"].append({"stack": stack.name, "new": not old, "changes": moved})
    size = human_size(sum(wheel.size for wheel in new.packages))
    summary = f"{len(new.packages)} wheels, {size}"
    if old and not moved:
        summary = "nothing moved"
    elif new.as_of:
        summary += f", as of {new.as_of}"
    terminal.say((stack.name, "bold"), f": {summary}")
    for line in moved:
        terminal.say(f"  {line}")
    for remark in remarks(stack, old, new, upgrade):
        terminal.note(remark)
