"""Resolve pins that a resolver would refuse, so that the other rules can still be asked."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from smokehouse.engines.vllm.layout import LAYOUT
from smokehouse.errors import Unavailable
from smokehouse.lock.dates import release_day, today
from smokehouse.lock.explain import explain, without_wheel
from smokehouse.lock.resolve import rank_of, resolve, tag_ranks
from smokehouse.lock.uv import ResolverInput, Unresolved
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog, Offer
from smokehouse.wheels.session import PARALLEL
from smokehouse.wheels.wheel import Wheel

NEWEST_GLIBC = "2.99"
_MOST_REPAIRS = 12
_DEMAND = re.compile(
    r"([a-z0-9][\w.-]*)\S* depends? on ([a-z0-9][\w.-]*)"
    r"(?:\[[^\]]*\]|\{[^}]*\})*((?:[<>=~!]=?[\w.*+]*[\w*],?)+)"
)


@dataclass(frozen=True)
class Resolution:
    wheels: tuple[Wheel, ...]
    as_of: date | None
    omitted: tuple[str, ...]  # indirect dependencies with no wheel, whether or not any is needed


def offers_for(pin: Pin, python: str, catalog: Catalog, glibc: str = NEWEST_GLIBC) -> list[Offer]:
    ranks = tag_ranks(ResolverInput(python, glibc, (), None))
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
        return bool(rank_of(pin.file, tag_ranks(ResolverInput(python, NEWEST_GLIBC, (), None))))
    return bool(offers_for(pin, python, catalog))


def _takes(offer: Offer, python: str) -> bool:
    try:
        return f"{python}.99" in SpecifierSet(offer.requires_python)
    except InvalidSpecifier:
        return True  # as for pip


def prefetch(pins: list[Pin], catalog: Catalog) -> None:
    if not catalog.sources.offline:
        with ThreadPoolExecutor(PARALLEL) as pool:
            list(pool.map(catalog.on_indexes, (pin.name for pin in pins if not pin.file)))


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
) -> Resolution:
    """Pins are forced; a dependency with no wheel is left out; vLLM wins any other dispute."""
    as_of, later = _dates(pins, stack, catalog)
    named = {pin.name for pin in pins}
    pinned = tuple(pin for pin in pins if pin.specifier or pin.file)
    unwanted = (*absent, *LAYOUT["packages"]["without-wheels"])
    wanted = ResolverInput(
        stack.python,
        glibc,
        tuple(pins),
        as_of,
        overrides=pinned if force else (),
        omit=tuple(name for name in unwanted if name not in named),
        later=later,
    )
    for repairs in range(_MOST_REPAIRS + 1):
        try:
            wheels = resolve(wanted, stack, catalog) if pins else ()
            break
        except Unresolved as failure:
            repaired = repairs < _MOST_REPAIRS and _repaired(wanted, failure, catalog, force)
            if not repaired:
                raise explain(failure, wanted, stack, catalog) from None
            wanted = repaired
    return Resolution(wheels, as_of, tuple(name for name in wanted.omit if name not in absent))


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
