"""Choose cells by stack names, globs and targets."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from smokehouse.errors import BadInput, suggest
from smokehouse.hardware.targets import Target, find_target
from smokehouse.matrix.stack import Matrix, Stack

Selection = list[tuple[Stack, tuple[Target, ...]]]


def select(matrix: Matrix, words: Sequence[str]) -> Selection:
    """The cells of any named stack on any named target. Every word must count for something."""
    stacks: dict[str, set[str]] = {}
    targets: dict[str, set[str]] = {}
    stack_names = [stack.name for stack in matrix.stacks]
    target_names = list(dict.fromkeys(t.name for stack in matrix.stacks for t in stack.targets))
    for word in words:
        if matching := _matching(word, stack_names):
            stacks[word] = matching
        elif matching := _matching(str(find_target(word) or word), target_names):
            targets[word] = matching
        else:
            fix = suggest(word, [*stack_names, *target_names])
            raise BadInput(f"`{word}` matches no stack and no target.", fix, matrix.file)
    wanted_stacks = set().union(*stacks.values()) or set(stack_names)
    wanted_targets = set().union(*targets.values()) or set(target_names)
    named = [stack for stack in matrix.stacks if stack.name in wanted_stacks]
    chosen = [(s, tuple(t for t in s.targets if t.name in wanted_targets)) for s in named]
    offered = list(dict.fromkeys(t.name for stack in named for t in stack.targets))
    for word, matching in targets.items():
        if matching.isdisjoint(offered):
            message = f"{named[0].name} has no target `{word}`."
            raise BadInput(message, suggest(word, offered), named[0].where("targets"))
    selection = [(stack, cells) for stack, cells in chosen if cells]
    for word, matching in stacks.items():
        if matching.isdisjoint(stack.name for stack, _ in selection):
            stack = next(stack for stack in named if stack.name in matching)
            message = f"`{word}` has none of the targets {', '.join(targets)}."
            fix = f"name one of {', '.join(map(str, stack.targets))}, or leave that stack out."
            raise BadInput(message, fix, stack.where("targets"))
    return selection


def _matching(word: str, names: list[str]) -> set[str]:
    return {name for name in names if fnmatchcase(name.lower(), word.lower())}
