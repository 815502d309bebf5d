"""The audit for any pins."""

from dataclasses import replace
from pathlib import Path

from smokehouse.adhoc.lenient import NEWEST_GLIBC, offers_for, prefetch, resolve_leniently
from smokehouse.adhoc.request import Request
from smokehouse.audit.findings import Report, some
from smokehouse.audit.run import judge
from smokehouse.audit.subject import Package, Subject
from smokehouse.audit.wheels import read_packages
from smokehouse.errors import BadInput, Broken, Unavailable
from smokehouse.hardware.systems import COMMON_LIBRARIES, System
from smokehouse.lock.dates import today
from smokehouse.matrix.pins import Pin, marker_holds
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

PYTHONS = ("3.12", "3.11", "3.10", "3.13", "3.9", "3.8", "3.14")  # in order of preference
_ELSEWHERE = "name its wheel by path or URL, or its index in UV_INDEX."

Unread = dict[str, tuple[str, str]]


def stack_for(request: Request, name: str, python: str, base: str = "") -> Stack:
    return Stack(
        name=name,
        python=python,
        base=base,
        pins=(*request.pins, *map(Pin, request.elsewhere)),
        targets=request.targets,
        matrix_file=Path("matrix.yaml"),
        as_of=request.as_of,
        promises=dict.fromkeys(request.backends, request.targets),
        drivers=dict.fromkeys(request.targets, request.driver) if request.driver else {},
    )


def fitting_python(pins: tuple[Pin, ...], catalog: Catalog) -> str:
    def fits(pin: Pin, python: str) -> bool:
        if pin.file:
            return f"-cp{python.replace('.', '')}-" in pin.file
        return bool(offers_for(pin, python, catalog))

    return max(PYTHONS, key=lambda python: sum(fits(pin, python) for pin in pins))


def _findable(pin: Pin, catalog: Catalog) -> Pin | None:
    """The default index may have torch 2.3.0+cu121 as 2.3.0. The wheel's stamp will tell."""
    python = catalog.stack.python
    if pin.file or offers_for(pin, python, catalog):
        return pin
    public = replace(pin, specifier=pin.specifier.partition("+")[0])
    return public if pin.name.startswith("torch") and offers_for(public, python, catalog) else None


def _read(
    request: Request, catalog: Catalog, progress: Progress
) -> tuple[dict[str, Package], Unread, str]:
    python = catalog.stack.python
    found = {pin: _findable(pin, catalog) for pin in request.pins}
    pins = [pin for pin in found.values() if pin]
    absent = [*request.elsewhere, *(pin.name for pin, findable in found.items() if not findable)]
    glibc = request.glibc or NEWEST_GLIBC
    if not all(pin.file or offers_for(pin, python, catalog, glibc) for pin in pins):
        glibc = NEWEST_GLIBC  # The glibc rule will say what that costs.
    with progress.step("Resolving"):
        resolution = resolve_leniently(pins, absent, glibc, catalog)
    packages, unread = read_packages(resolution.wheels, catalog, progress)
    for pin, findable in found.items():
        package = packages.get(pin.name)
        if not findable or (
            findable != pin and package and package.stamp("version") != pin.version
        ):
            unread[pin.name] = f"The index has no wheel of {pin} for Python {python}.", _ELSEWHERE
    return packages, unread, str(resolution.as_of or "today")


def check(request: Request, progress: Progress) -> Report:
    catalog = Catalog(
        stack_for(request, "these pins", request.python or PYTHONS[0]), read_sources(Path())
    )
    packages: dict[str, Package] = {}
    try:
        prefetch(list(request.pins), catalog)
        python = request.python or fitting_python(request.pins, catalog)
        pins = tuple(pin for pin in request.pins if marker_holds(pin.marker, python))
        request = replace(request, pins=pins)
        catalog.stack = stack_for(request, catalog.stack.name, python)
        packages, unread, as_of = _read(request, catalog, progress)
    except (Broken, Unavailable) as error:
        first, *others = (pin.name for pin in catalog.stack.pins)
        unread = {
            first: (f"{some([first, *others])} could not be read: {error.message}", error.fix)
        }
        as_of = "unknown"
    for name in request.elsewhere:
        unread[name] = (
            f"{name} was not installed from an index, so its bytes are unknown.",
            _ELSEWHERE,
        )
    if not catalog.stack.pins:
        raise BadInput("no pin applies to Linux with this Python.", "check their markers.")
    versions = {pin.name: pin.version or "" for pin in request.pins} | request.elsewhere
    packages |= {
        name: Package(name, version, None)
        for name, version in versions.items()
        if name in unread or as_of == "unknown"
    }
    system = System(glibc=request.glibc, libraries=COMMON_LIBRARIES)
    subject = Subject(catalog.stack, packages, system, False, request.dtype, unread)
    understood = {
        "packages": ", ".join([*map(str, request.pins), *request.elsewhere]),
        "target": ", ".join(map(str, request.targets)),
        "python": catalog.stack.python,
        "driver": request.driver,
        "glibc": request.glibc,
        "backend": ", ".join(request.backends),
        "dtype": request.dtype,
        "as-of": as_of,
    }
    report = judge(subject, request.targets, today())
    return replace(report, understood={key: value for key, value in understood.items() if value})
