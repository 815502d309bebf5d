"""The stacks that differ between two checkouts of a project, each with its earlier self."""

from collections.abc import Iterator

from smokehouse.errors import BadInput
from smokehouse.lock.lockfile import Lock, current_lock
from smokehouse.matrix.stack import Matrix, Stack
from smokehouse.progress import Progress

Locked = tuple[Stack, Lock]


def _earlier_selves(base: Matrix, matrix: Matrix) -> dict[str, Stack]:
    """By today's name. Names hold versions, so one that came is taken for the one that went."""
    earlier, names = {each.name: each for each in base.stacks}, {s.name for s in matrix.stacks}
    gone, came = earlier.keys() - names, names - earlier.keys()
    if len(gone) == len(came) == 1:
        earlier[came.pop()] = earlier[gone.pop()]
    return earlier


def _what_is_compared(stack: Stack, lock: Lock) -> object:
    return lock.wheels, stack.env, stack.models, stack.targets, stack.drivers, stack.promises


def changed_stacks(
    base: Matrix, matrix: Matrix, stacks: list[Stack], progress: Progress
) -> Iterator[tuple[Locked, Locked]]:
    earlier = _earlier_selves(base, matrix)
    for stack in stacks:
        after = stack, current_lock(stack)
        if not (old := earlier.get(stack.name)):
            progress.note(f"{stack.name} is new, so it is not compared.")
            continue
        try:
            before = old, current_lock(old)
        except BadInput as error:  # The change may be what mends it.
            progress.note(f"{stack.name} is not compared. In the base, {error.message}")
            continue
        if before[1].source or after[1].source:
            progress.note(f"{stack.name} is built from source, so it is not compared.")
        elif _what_is_compared(*before) != _what_is_compared(*after):
            yield before, after
