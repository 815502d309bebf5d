"""Resolve pins that a resolver would refuse, so that the other rules can still be asked."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date, timedelta

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from smokehouse.errors import Unavailable
from smokehouse.lock.dates import release_day, today
from smokehouse.lock.explain import explain, without_wheel
from smokehouse.lock.resolve import KNOWN, rank_of, resolve, tag_ranks
from smokehouse.lock.uv import Question, Unresolved
from smokehouse.matrix.pins import Pin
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
    ranks = tag_ranks(Question(python, glibc, (), None))
    allowed = SpecifierSet(pin.specifier, prereleases=True)
    listed = catalog.in_folders(pin.name)
    listed += [] if catalog.sources.offline else catalog.on_indexes(pin.name)
    return [
        offer
        for offer in listed
        if offer.version in allowed and rank_of(offer.file, ranks) and _takes(offer, python)
    ]


def _takes(offer: Offer, python: str) -> bool:
    try:
        return f"{python}.99" in SpecifierSet(offer.requires_python)
    except InvalidSpecifier:
        return True  # as for pip


def prefetch(pins: list[Pin], catalog: Catalog) -> None:
    if not catalog.sources.offline:
        with ThreadPoolExecutor(PARALLEL) as pool:
            list(pool.map(catalog.on_indexes, (pin.name for pin in pins if not pin.file)))


def _dates(pins: list[Pin], catalog: Catalog) -> tuple[date | None, dict[str, date]]:
    """The date, and the pins that are let past it."""
    written = catalog.stack.as_of
    try:
        days = {pin.name: day for pin in pins if (day := release_day(pin, catalog))}
    except Unavailable:
        if isinstance(written, date):
            raise
        return None, {}  # The index has no dates, and none was asked for.
    if written == "none" or (written == "auto" and not days):
        return None, {}
    as_of = written if isinstance(written, date) else max(days.values()) + timedelta(days=1)
    return as_of, dict.fromkeys(days, today())


def resolve_leniently(
    pins: list[Pin], absent: list[str], glibc: str, catalog: Catalog, force: bool = True
) -> Resolution:
    """Pins are forced; a dependency with no wheel is left out; vLLM wins any other dispute."""
    as_of, later = _dates(pins, catalog)
    named = {pin.name for pin in pins}
    question = Question(
        catalog.stack.python,
        glibc,
        tuple(pins),
        as_of,
        overrides=tuple(pin for pin in pins if force and (pin.specifier or pin.file)),
        omit=tuple(name for name in (*absent, *KNOWN["without-wheels"]) if name not in named),
        later=later,
    )
    for repairs in range(_MOST_REPAIRS + 1):
        try:
            wheels = resolve(question, catalog) if pins else ()
            break
        except Unresolved as failure:
            repaired = repairs < _MOST_REPAIRS and _repaired(question, failure, catalog, force)
            if not repaired:
                raise explain(failure, question, catalog) from None
            question = repaired
    return Resolution(wheels, as_of, tuple(name for name in question.omit if name not in absent))


def _repaired(
    question: Question, failure: Unresolved, catalog: Catalog, force: bool
) -> Question | None:
    if "No solution found" not in failure.output or "upload date" in failure.output:
        return None
    settled = {*question.omit, *(pin.name for pin in (*question.requirements, *question.overrides))}
    lacking = [name for name in without_wheel(failure) if name not in settled]
    if lacking and force and question.glibc != NEWEST_GLIBC:
        newer = [
            offers_for(Pin(lacking[0]), question.python, catalog, g)
            for g in (question.glibc, NEWEST_GLIBC)
        ]
        if newer[0] != newer[1]:
            return replace(question, glibc=NEWEST_GLIBC)  # The glibc rule will say what that costs.
    if lacking:
        lacking.sort(key=lambda name: bool(offers_for(Pin(name), question.python, catalog)))
        return replace(question, omit=(*question.omit, lacking[0]))
    demands = [found for found in _DEMAND.findall(failure.output) if found[1] not in settled]
    if not (demands and force):
        return None
    demanders = Counter(name for _, name in {(who, name) for who, name, _ in demands})
    _, name, specifier = max(demands, key=lambda d: (demanders[d[1]], d[0] == "vllm"))
    return replace(question, overrides=(*question.overrides, Pin(name, specifier.rstrip(","))))
