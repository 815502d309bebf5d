"""The day that a stack is resolved as of."""

from datetime import UTC, date, datetime, timedelta

from packaging.specifiers import SpecifierSet

from smokehouse.lock.explain import undated
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog


def today() -> date:
    return datetime.now(UTC).date()


def day_after_newest_pin(stack: Stack, catalog: Catalog) -> date | None:
    """None if no pin has a date: local, URL and named-index packages are exempt."""
    pins = (*stack.pins, *stack.overrides)
    days = [day for pin in pins if (day := release_day(pin, stack, catalog))]
    return max(days) + timedelta(days=1) if days else None


def release_day(pin: Pin, stack: Stack, catalog: Catalog) -> date | None:
    if pin.file or not pin.version or stack.index_of(pin.name):
        return None
    in_folder = any(str(offer.version) == pin.version for offer in catalog.in_folders(pin.name))
    if catalog.sources.offline:
        return None
    allowed = SpecifierSet(pin.specifier, prereleases=True)
    offers = [offer for offer in catalog.on_indexes(pin.name) if offer.version in allowed]
    if offers and not in_folder and not any(offer.uploaded for offer in offers):
        raise undated(stack)
    # A wheel for a new Python may be added long after the release.
    own = [offer for offer in offers if f"-cp{stack.python.replace('.', '')}-" in offer.file]
    times = [offer.uploaded for offer in own or offers if offer.uploaded]
    return min(times).astimezone(UTC).date() if times else None


def uploaded_after(day: date, package: str, file: str, catalog: Catalog) -> bool:
    times = (offer.uploaded for offer in catalog.on_indexes(package) if offer.file == file)
    return any(time and time.astimezone(UTC).date() > day for time in times)
