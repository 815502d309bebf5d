"""The one family of errors. Each says what happened, where, and what to do next."""

import difflib
import re
from collections.abc import Iterable, Sequence

from smokehouse.credentials import redact

DISK_IS_FULL = "the disk is full. Free some of it, or move SMOKEHOUSE_CACHE to another."
_NO_SPACE = re.compile("no space left|disk quota exceeded", re.I)


class SmokehouseError(Exception):
    exit_code: int

    def __init__(self, message: str, fix: str, where: object = None) -> None:
        self.message = redact(f"{where}: {message}" if where else message)
        # Any child may say so, and then whatever else its caller would advise is beside the point.
        self.fix = DISK_IS_FULL if _NO_SPACE.search(message) else redact(fix)
        super().__init__(f"{self.message}\nFix: {self.fix}")

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.message, self.fix)


class Broken(SmokehouseError):
    """The stack, or something made from it, is faulty."""

    exit_code = 1


class BadInput(SmokehouseError):
    """A file or an argument cannot be used as written."""

    exit_code = 2


class Unavailable(SmokehouseError):
    """Nothing could be established: an index, the engine or the disk fell short."""

    exit_code = 3


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_folded = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word[:100].lower(), by_folded, n=1, cutoff=cutoff)
    return by_folded[found[0]] if found else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A fix that names the valid word nearest to a mistyped one."""
    found = nearest(word, choices, cutoff=0)
    return f"did you mean `{found}`?" if found else "remove it."


def tail(output: str, lines: int = 30) -> str:
    """The end of a child's output, indented to sit under a message."""
    return "\n".join(f"  {line}" for line in output.strip().splitlines()[-lines:])


def first_few(items: Sequence[object], most: int = 3) -> str:
    """Such as "a, b, c and 4 more"."""
    listed = ", ".join(map(str, items[:most]))
    if len(items) > most:
        return f"{listed} and {len(items) - most} more"
    return listed
