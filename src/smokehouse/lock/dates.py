"""The day that a stack is resolved as of."""

from datetime import UTC, date, datetime, timedelta

from packaging.specifiers import SpecifierSet

from smokehouse.lock.explain import undated
from smokehouse.wheels.index import Catalog


def today() -> date:
    return datetime.now(UTC).date()


def day_after_newest_pin(catalog: Catalog) -> date | None:
    """None if no pin has a date: local, URL and named-index packages are exempt."""
    stack = catalog.stack
    days = []
    for pin in (*stack.pins, *stack.overrides):
        if pin.file or not pin.version or stack.index_of(pin.name):
            continue
        allowed = SpecifierSet(pin.specifier, prereleases=True)
        in_folder = any(str(o.version) == pin.version for o in catalog.in_folders(pin.name))
        if in_folder and catalog.sources.offline:
            continue
        offers = [offer for offer in catalog.on_indexes(pin.name) if offer.version in allowed]
        times = sorted(offer.uploaded for offer in offers if offer.uploaded)
        if offers and not times and not in_folder:
            raise undated(stack)
        # A wheel that is added long after the release, for a new Python, says nothing of its age.
        ours = "cp" + stack.python.replace(".", "")
        own = sorted(o.uploaded for o in offers if o.uploaded and f"-{ours}-" in o.file)
        days += [time.astimezone(UTC).date() for time in (own or times)[:1]]
    return max(days) + timedelta(days=1) if days else None


def uploaded_after(day: date, package: str, file: str, catalog: Catalog) -> bool:
    times = (offer.uploaded for offer in catalog.on_indexes(package) if offer.file == file)
    return any(time and time.astimezone(UTC).date() > day for time in times)
