"""The search for the releases that break a stack, among packages that have moved."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from packaging.version import Version

from smokehouse.lock.resolve import rank_of, tag_ranks
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog

Versions = Mapping[str, str]


class Trials(Protocol):
    """Each takes versions in place of those that are known to work."""

    def moved(self, versions: Versions) -> frozenset[str] | None:
        """What must move along with these. None if they cannot be installed together."""

    def breaks(self, versions: Versions) -> bool: ...


def releases_between(
    old: Versions, new: Versions, stack: Stack, catalog: Catalog
) -> dict[str, list[str]]:
    """For each package that has moved, with both ends."""
    ranks, releases = tag_ranks(stack.python, stack.arch), {}
    for name, was in old.items():
        if (now := new.get(name, was)) == was:
            continue
        usable = {offer.version for offer in catalog.anywhere(name) if rank_of(offer.file, ranks)}
        between = (v for v in usable if Version(was) < v < Version(now) and not v.is_prerelease)
        releases[name] = [was, *map(str, sorted(between)), now]
    return releases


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
        ends = range(len(names) - 1)
        at = bisect_left(ends, True, key=lambda end: breaks([*found, *names[: end + 1]]))
        found, names = [*found, names[at]], names[:at]
    return sorted(found)


def culprits(releases: Mapping[str, Sequence[str]], trials: Trials) -> list[Culprit]:
    """`releases` has each moved package's versions, from one that works to one that does not."""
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
