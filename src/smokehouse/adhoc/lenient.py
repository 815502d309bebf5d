"""Resolve pins that a resolver would refuse, so that the other rules can still be asked."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from smokehouse.engines.vllm.layout import LAYOUT
from smokehouse.errors import Unavailable
from smokehouse.lock.dates import release_day, today
from smokehouse.lock.explain import explain, without_wheel
from smokehouse.lock.resolve import NEWEST_GLIBC, rank_of, resolve, tag_ranks
from smokehouse.lock.uv import ResolverInput, Unresolved
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.parallel import in_threads
from smokehouse.wheels.index import Catalog, Offer
from smokehouse.wheels.session import PARALLEL
from smokehouse.wheels.wheel import Wheel

_MOST_REPAIRS = 12
_MOST_FORCED_SINGLY = 3
_PATIENCE = 20  # seconds that uv may search before all pins are forced
_OF_ANOTHER_PYTHON = re.compile(r"matching Python \w+ tag|(requires?|depends? on) Python ?[<>=~]")
_DEMAND = re.compile(
    r"([a-z0-9][\w.-]*)\S* depends? on ([a-z0-9][\w.-]*)"
    r"(?:\[[^\]]*\]|\{[^}]*\})*((?:[<>=~!]=?[\w.*+]*[\w*],?)+)"
)


@dataclass(frozen=True)
class Resolution:
    wheels: tuple[Wheel, ...]
    as_of: date | None
    omitted: tuple[str, ...]  # indirect dependencies with no wheel, whether or not any is needed
    suits_python: bool = True  # whether none of those is only for other Pythons


def offers_for(pin: Pin, python: str, catalog: Catalog, glibc: str = NEWEST_GLIBC) -> list[Offer]:
    ranks = tag_ranks(python, catalog.arch, glibc)
    allowed = SpecifierSet(pin.specifier, prereleases=True)
    listed = catalog.in_folders(pin.name)
    if not catalog.sources.offline:
        listed += catalog.on_indexes(pin.name)
    return [
        offer
        for offer in listed
        if offer.version in allowed and rank_of(offer.file, ranks) and _takes(offer, python)
    ]


def has_wheel(pin: Pin, python: str, catalog: Catalog) -> bool:
    if pin.file:  # By its tags: vLLM's `cp38-abi3` is for any Python from 3.8 on.
        return bool(rank_of(pin.file, tag_ranks(python, catalog.arch)))
    return bool(offers_for(pin, python, catalog))


def _takes(offer: Offer, python: str) -> bool:
    try:
        return f"{python}.99" in SpecifierSet(offer.requires_python)
    except InvalidSpecifier:
        return True  # as for pip


def prefetch(pins: list[Pin], catalog: Catalog) -> None:
    if not catalog.sources.offline:
        list(in_threads(catalog.on_indexes, [pin.name for pin in pins if not pin.file], PARALLEL))


def _dates(pins: list[Pin], stack: Stack, catalog: Catalog) -> tuple[date | None, dict[str, date]]:
    """The date, and the pins that are let past it."""
    written = stack.as_of
    try:
        days = {pin.name: day for pin in pins if (day := release_day(pin, stack, catalog))}
    except Unavailable:
        if isinstance(written, date):
            raise
        return None, {}  # The index has no dates, and none was asked for.
    if written == "none" or (written == "auto" and not days):
        return None, {}
    as_of = written if isinstance(written, date) else max(days.values()) + timedelta(days=1)
    return as_of, dict.fromkeys(days, today())


def resolve_leniently(
    pins: list[Pin],
    absent: list[str],
    glibc: str,
    stack: Stack,
    catalog: Catalog,
    force: bool = True,
    versions: Sequence[Pin] = (),
    keep: Set[str] = frozenset(),
    installed: Mapping[str, str] | None = None,
) -> Resolution:
    """Disputed pins are forced, what has no wheel is left out, and vLLM wins any other dispute.

    `versions` hold for those of them that are needed, and `keep` is as for `resolve`. What is
    `installed` stays, where the pins allow it. The stack's constraints hold as its pins do.
    """
    as_of, later = _dates([*pins, *versions], stack, catalog)
    named = {pin.name for pin in pins}
    unwanted = (*absent, *LAYOUT["packages"]["without-wheels"])
    wanted = ResolverInput(
        stack.python,
        glibc,
        tuple(pins),
        as_of,
        overrides=tuple(versions),
        constraints=tuple(pin.requirement() for pin in stack.constraints),
        preferred=installed or {},
        omit=tuple(name for name in unwanted if name not in named),
        later=later,
        arch=stack.arch,
    )
    suits_python = True
    for repairs in range(_MOST_REPAIRS + 1):
        can_force = force and bool(_unforced(wanted))
        try:
            attempt = replace(wanted, patience=_PATIENCE if can_force else None)
            wheels = resolve(attempt, stack, catalog, keep) if pins else ()
            break
        except Unresolved as failure:
            repaired = _with_pins_forced(wanted, failure) if can_force else None
            repaired = repaired or (_with_bounds_forced(wanted, failure, stack) if force else None)
            if not repaired and (repaired := _repaired(wanted, failure, catalog, force)):
                suits_python &= not _OF_ANOTHER_PYTHON.search(failure.output)
            if not repaired and can_force and "No solution found" in failure.output:
                repaired = _forcing(wanted, _unforced(wanted))
            if not repaired or repairs == _MOST_REPAIRS:
                raise explain(failure, wanted, stack, catalog) from None
            wanted = repaired
    omitted = tuple(name for name in wanted.omit if name not in absent)
    return Resolution(wheels, as_of, omitted, suits_python)


def _unforced(wanted: ResolverInput) -> list[Pin]:
    pinned = (pin for pin in wanted.requirements if pin.specifier or pin.file)
    return [pin for pin in pinned if pin not in wanted.overrides]


def _forcing(wanted: ResolverInput, pins: Sequence[Pin]) -> ResolverInput:
    return replace(wanted, overrides=(*wanted.overrides, *pins))


def _with_pins_forced(wanted: ResolverInput, failure: Unresolved) -> ResolverInput | None:
    """As few as will do, since what is not pinned follows only the pins that are not forced."""
    unforced = _unforced(wanted)
    demanded = {name for who, name, _ in _DEMAND.findall(failure.output) if who != "this-stack"}
    disputed = [pin for pin in unforced if pin.name in demanded]
    forced = [pin for pin in wanted.overrides if pin in wanted.requirements]
    if failure.timed_out or (disputed and len(forced) >= _MOST_FORCED_SINGLY):
        return _forcing(wanted, unforced)
    return _forcing(wanted, disputed) if disputed else None


def _with_bounds_forced(
    wanted: ResolverInput, failure: Unresolved, stack: Stack
) -> ResolverInput | None:
    demanded = {name for _, name, _ in _DEMAND.findall(failure.output)}
    disputed = [pin for pin in stack.constraints if pin.name in demanded]
    unforced = [pin for pin in disputed if all(pin.name != each.name for each in wanted.overrides)]
    return _forcing(wanted, unforced) if unforced else None


def _repaired(
    wanted: ResolverInput, failure: Unresolved, catalog: Catalog, force: bool
) -> ResolverInput | None:
    if "No solution found" not in failure.output or "upload date" in failure.output:
        return None
    settled = {*wanted.omit, *(pin.name for pin in (*wanted.requirements, *wanted.overrides))}
    lacking = [name for name in without_wheel(failure) if name not in settled]
    if lacking and force and wanted.glibc != NEWEST_GLIBC:
        offers = partial(offers_for, Pin(lacking[0]), wanted.python, catalog)
        if offers(wanted.glibc) != offers(NEWEST_GLIBC):
            return replace(wanted, glibc=NEWEST_GLIBC)  # The glibc rule will say what that costs.
    if lacking:
        lacking.sort(key=lambda name: bool(offers_for(Pin(name), wanted.python, catalog)))
        return replace(wanted, omit=(*wanted.omit, lacking[0]))
    demands = [found for found in _DEMAND.findall(failure.output) if found[1] not in settled]
    if not (demands and force):
        return None
    demanders = Counter(name for _, name in {(who, name) for who, name, _ in demands})

    def weight(demand: tuple[str, str, str]) -> tuple[int, bool]:
        """The package that most others dispute is settled first, and vLLM's way if it has one."""
        who, name, _ = demand
        return demanders[name], who == "vllm"

    _, name, specifier = max(demands, key=weight)
    return replace(wanted, overrides=(*wanted.overrides, Pin(name, specifier.rstrip(","))))
