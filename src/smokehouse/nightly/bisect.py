"""Which packages' new versions break a stack, and from which version on."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

Versions = Mapping[str, str]


class Trials(Protocol):
    """Both try the lock with these versions, and with whatever must move along."""

    def moved(self, versions: Versions) -> frozenset[str] | None:
        """It only resolves. None if they cannot be installed together."""

    def breaks(self, versions: Versions) -> bool: ...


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


def culprits(releases: Mapping[str, Sequence[str]], trials: Trials) -> list[Culprit]:
    """`releases` has each moved package's versions, from the locked one to today's."""
    held: dict[str, str] = {}  # the culprits so far, each at its last good version

    def newest(names: Sequence[str]) -> Versions:
        return {name: releases[name][-1] for name in names} | held

    def break_it(names: Sequence[str]) -> bool:
        return trials.breaks(newest(names))

    found: list[Culprit] = []
    while True:
        free = sorted(releases.keys() - held.keys())
        if trials.moved(newest(free)) is None:  # Some of them need a culprit's new version.
            free = [name for name in free if trials.moved(newest([name])) is not None]
        if not (free and break_it(free)):
            return found
        names = smallest(free, break_it)
        dragged = sorted(set(free).intersection(trials.moved(newest(names)) or ()) - set(names))
        if dragged and break_it(dragged):
            names = smallest(dragged, break_it)
        versions, last_good = dict(newest(names)), {}
        for name in names:
            good = _last_good(name, releases[name], versions, trials)
            last_good[name], versions[name] = releases[name][good : good + 2]
        found.append(Culprit({name: versions[name] for name in names}, last_good))
        held[names[0]] = last_good[names[0]]


def _last_good(name: str, releases: Sequence[str], others: Versions, trials: Trials) -> int:
    return bisect_left(releases[1:-1], True, key=lambda each: trials.breaks({**others, name: each}))
