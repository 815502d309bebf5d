"""Which packages' new versions break a stack, and from which version on."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Versions = Mapping[str, str]


class Trial(NamedTuple):
    breaks: bool
    moved: frozenset[str]  # those that were asked to, and those that had to


@dataclass(frozen=True)
class Culprit:
    packages: dict[str, str]  # the first bad version of each; it takes all of them to break it
    last_good: dict[str, str]

    @property
    def pin(self) -> str:
        """Holding one of them back is enough."""
        name, version = next(iter(self.packages.items()))
        return f"{name}<{version}"


def smallest(names: Sequence[str], breaks: Callable[[Sequence[str]], bool]) -> list[str]:
    """A subset that breaks, and from which none can be left out. All of `names` must break."""
    found: list[str] = []
    while names and not (found and breaks(found)):
        # The last of the shortest prefix that breaks is needed, and those after it are not.
        at = bisect_left(
            range(len(names) - 1), True, key=lambda n: breaks([*found, *names[: n + 1]])
        )
        found, names = [*found, names[at]], names[:at]
    return sorted(found)


def culprits(
    releases: Mapping[str, Sequence[str]], attempt: Callable[[Versions], Trial]
) -> list[Culprit]:
    """`releases` has each moved package's versions, from the locked one to today's.

    `attempt` tries the lock with these versions, and with whatever must move along.
    """
    held: dict[str, str] = {}  # the culprits so far, each at its last good version

    def newest(names: Sequence[str]) -> Versions:
        return {name: releases[name][-1] for name in names} | held

    found = []
    while (free := sorted(releases.keys() - held.keys())) and attempt(newest(free)).breaks:
        names = smallest(free, lambda some: attempt(newest(some)).breaks)
        dragged = sorted(attempt(newest(names)).moved.intersection(free) - set(names))
        if dragged and attempt(newest(dragged)).breaks:
            names = smallest(dragged, lambda some: attempt(newest(some)).breaks)
        versions, last_good = dict(newest(names)), {}
        for name in names:
            good = _last_good(name, releases[name], versions, attempt)
            last_good[name], versions[name] = releases[name][good : good + 2]
        found.append(Culprit({name: versions[name] for name in names}, last_good))
        held[names[0]] = last_good[names[0]]
    return found


def _last_good(
    name: str, releases: Sequence[str], others: Versions, attempt: Callable[[Versions], Trial]
) -> int:
    return bisect_left(
        releases[1:-1], True, key=lambda each: attempt({**others, name: each}).breaks
    )
