"""The audit for any pins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from smokehouse.adhoc.lenient import (
    NEWEST_GLIBC,
    has_wheel,
    offers_for,
    prefetch,
    resolve_leniently,
)
from smokehouse.adhoc.request import Request, one_for_each_package
from smokehouse.adhoc.run.serving import Serving
from smokehouse.audit.findings import UNREAD, Finding, Installed, Report
from smokehouse.audit.installation import Installation
from smokehouse.audit.package import Package, Unread
from smokehouse.engines.vllm.audit import judge, read_packages
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable, first_few, redact
from smokehouse.hardware.systems import COMMON_LIBRARIES, System
from smokehouse.lock.dates import today
from smokehouse.matrix.pins import Pin, marker_holds
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources, read_sources
from smokehouse.wheels.wheel import Wheel

if TYPE_CHECKING:  # What a run imports would add a quarter to the time of an audit.
    from smokehouse.adhoc.run.sites import Site

PYTHONS = ("3.12", "3.11", "3.10", "3.13", "3.9", "3.8", "3.14")  # in order of preference
_NAME_ITS_WHEEL = "name its wheel by path or URL, or its index in UV_INDEX."


@dataclass(frozen=True)
class _Read:
    packages: dict[str, Package]
    unread: dict[str, Unread]
    as_of: str = "unknown"
    wheels: tuple[Wheel, ...] = ()


@dataclass(frozen=True)
class Subject:
    """What is checked."""

    installation: Installation
    site: Callable[[], Site]  # For pins, calling it installs them.
    understood: Mapping[str, str]  # how it was come by
    doubted_indexes: Sequence[str] = ()


def stack_for(request: Request, name: str, python: str, base: str = "") -> Stack:
    return Stack(
        name=name,
        python=python,
        base=base,
        pins=(*request.pins, *(Pin(mention.name) for mention in request.unreadable)),
        targets=request.targets,
        matrix_file=Path("matrix.yaml"),
        as_of=request.as_of,
        promises=dict.fromkeys(request.backends, request.targets),
        drivers=dict.fromkeys(request.targets, request.driver) if request.driver else {},
    )


def fitting_python(pins: tuple[Pin, ...], catalog: Catalog) -> str:
    """The most preferred of those for which the most pins have a wheel."""
    return max(PYTHONS, key=lambda python: sum(has_wheel(pin, python, catalog) for pin in pins))


def check(request: Request, progress: Progress, serving: Serving | None = None) -> Report:
    return judge_subject(request, from_pins(request, progress), progress, serving)


def judge_subject(
    request: Request, subject: Subject, progress: Progress, serving: Serving | None
) -> Report:
    installation = subject.installation
    report = judge(installation, request.targets, today())
    if serving:
        from smokehouse.adhoc.run.answer import with_runs

        site = subject.site if "vllm" in installation.packages else _nothing_to_serve
        report = with_runs(report, installation, site, serving, request.target_names, progress)
    if subject.doubted_indexes:
        report = _in_doubt(report, subject.doubted_indexes)
    packages = (
        Installed(name, package.version, name in installation.named)
        for name, package in sorted(installation.packages.items())
    )
    understood = _understood(request, installation.stack.python, subject.understood, serving)
    return replace(report, understood=understood, packages=tuple(packages))


def _nothing_to_serve() -> Site:
    raise Unavailable("vLLM is not among the packages.", "add it, or leave out the run.")


def from_pins(request: Request, progress: Progress) -> Subject:
    sources = read_sources(Path())
    catalog = Catalog(stack_for(request, "these pins", PYTHONS[0]), sources)
    python, failure = request.python or PYTHONS[0], None
    try:
        prefetch(list(request.pins), catalog)
        python = request.python or fitting_python(request.pins, catalog)
    except Unavailable as error:
        failure = error
    applying = (pin for pin in request.pins if marker_holds(pin.marker, python))
    request = replace(request, pins=one_for_each_package(applying))
    stack = stack_for(request, "these pins", python)
    if not stack.pins:
        raise BadInput("no pin applies to Linux with this Python.", "check their markers.")
    try:
        read = _all_unread(stack, failure) if failure else _read(request, stack, catalog, progress)
    except (Broken, Unavailable) as error:
        read = _all_unread(stack, error)
    for mention in request.unreadable:
        read.packages[mention.name] = Package(mention.name, mention.pin.version or "", None)
        read.unread[mention.name] = Unread(f"{mention.name} {mention.unread}.", _NAME_ITS_WHEEL)
    system = System(glibc=request.glibc, libraries=COMMON_LIBRARIES)
    installation = Installation(stack, read.packages, system, False, request.dtype, read.unread)

    def install() -> Site:
        from smokehouse.adhoc.run.install import environment_with

        if read.unread:
            why, fix = next(iter(read.unread.values()))
            raise Unavailable(f"the stack cannot be installed as it is. {why}", fix)
        return environment_with(read.wheels, stack, catalog, progress)

    names = [*map(str, request.pins), *(mention.name for mention in request.unreadable)]
    understood = {"packages": ", ".join(names), "as-of": read.as_of}
    return Subject(installation, install, understood, _unconfigured(request.indexes, sources))


def _findable(pin: Pin, python: str, catalog: Catalog) -> Pin | None:
    """The default index may have torch 2.3.0+cu121 as 2.3.0. The wheel's stamp will tell."""
    if pin.file or offers_for(pin, python, catalog):
        return pin
    public = replace(pin, specifier=pin.specifier.partition("+")[0])
    if pin.name.startswith("torch") and offers_for(public, python, catalog):
        return public
    return None


def _with_wanted_extras(pin: Pin, packages: Mapping[str, Package]) -> Pin:
    """A forced pin replaces a requirement whole, but `fastapi[standard]` must keep its extra."""
    wanted = set(pin.extras)
    for package in packages.values():
        for declared in package.requires:
            if declared.name == pin.name:
                wanted |= declared.extras
    return pin if wanted == set(pin.extras) else replace(pin, extras=tuple(sorted(wanted)))


def _read(request: Request, stack: Stack, catalog: Catalog, progress: Progress) -> _Read:
    python = stack.python
    found = {pin: _findable(pin, python, catalog) for pin in request.pins}
    pins = [pin for pin in found.values() if pin]
    absent = [mention.name for mention in request.unreadable]
    absent += [pin.name for pin, findable in found.items() if not findable]
    glibc = request.glibc or NEWEST_GLIBC
    if not all(pin.file or offers_for(pin, python, catalog, glibc) for pin in pins):
        glibc = NEWEST_GLIBC  # The glibc rule will say what that costs.
    while True:
        with progress.step("Resolving"):
            resolution = resolve_leniently(pins, absent, glibc, stack, catalog)
        packages, unread = read_packages(resolution.wheels, catalog, progress)
        before, pins = pins, [_with_wanted_extras(pin, packages) for pin in pins]
        if pins == before:
            break
    for pin, findable in found.items():
        package = packages.get(pin.name)
        is_another_build = findable != pin and package and package.stamp("version") != pin.version
        if not findable or is_another_build:
            why = f"The index has no wheel of {pin} for Python {python}."
            unread[pin.name] = Unread(why, _NAME_ITS_WHEEL)
        if pin.name in unread:
            packages[pin.name] = Package(pin.name, pin.version or "", None)
    return _Read(packages, unread, str(resolution.as_of or "today"), resolution.wheels)


def _all_unread(stack: Stack, error: SmokehouseError) -> _Read:
    """The rules that need no bytes are still asked."""
    packages = {pin.name: Package(pin.name, pin.version or "", None) for pin in stack.pins}
    why = f"{first_few(list(packages))} could not be read: {error.message}"
    return _Read(packages, {stack.pins[0].name: Unread(why, error.fix)})


def _unconfigured(indexes: tuple[str, ...], sources: Sources) -> list[str]:
    if not indexes:
        return []
    configured = {redact(url).rstrip("/") for url in (*sources.indexes, *sources.folders)}
    return [index for index in indexes if index.rstrip("/") not in configured]


def _in_doubt(report: Report, indexes: Sequence[str]) -> Report:
    """Another index may have other bytes under the same version, so no finding is certain."""
    doubt = Finding(
        UNREAD,
        "warning",
        "index",
        f"The text names the index {first_few(indexes)}, which was not contacted. The wheels that "
        "were read may not be the ones that it has.",
        "if you trust it, name it in UV_INDEX or UV_FIND_LINKS, and check again.",
        targets=tuple(cell.target for cell in report.cells),
    )
    findings = [replace(finding, severity="warning") for finding in report.findings]
    cells = tuple(replace(cell, verdict="unknown") for cell in report.cells)
    return replace(report, findings=(doubt, *findings), cells=cells)


def _understood(
    request: Request, python: str, own: Mapping[str, str], serving: Serving | None
) -> dict[str, str]:
    passed_over = [f"{mention.pin} on line {mention.line}" for mention in request.passed_over]
    understood = {
        **{key: value for key, value in own.items() if key != "as-of"},
        "target": ", ".join(map(str, request.targets)),
        "python": python,
        "driver": request.driver,
        "glibc": request.glibc,
        "backend": ", ".join(request.backends),
        "dtype": request.dtype,
        "as-of": own.get("as-of"),
        "model": serving and (serving.model or "built in"),
        "passed over": first_few(passed_over, 10),
    }
    return {key: value for key, value in understood.items() if value}
