"""From pins to the packages that they install."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet

from smokehouse.adhoc.lenient import Resolution, has_wheel, offers_for, prefetch, resolve_leniently
from smokehouse.adhoc.request import Request, Subject, one_for_each_package, stack_for
from smokehouse.audit.installation import Installation
from smokehouse.audit.package import Package, Unread
from smokehouse.credentials import redact
from smokehouse.engines.vllm.audit import read_packages
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable, first_few
from smokehouse.hardware.systems import COMMON_LIBRARIES, System
from smokehouse.lock.explain import OtherPython
from smokehouse.lock.resolve import NEWEST_GLIBC
from smokehouse.matrix.pins import Pin, marker_holds
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources, read_sources
from smokehouse.wheels.wheel import Wheel

if TYPE_CHECKING:  # What a run imports would add a quarter to the time of an audit.
    from smokehouse.run.runners import Runner

_NAME_ITS_WHEEL = "name its wheel by path or URL, or its index in UV_INDEX."


@dataclass(frozen=True)
class _Read:
    packages: dict[str, Package]
    unread: dict[str, Unread]
    as_of: str = "unknown"
    wheels: tuple[Wheel, ...] = ()


def fitting_pythons(request: Request, catalog: Catalog) -> list[str]:
    """Those for which the fewest pins lack a wheel, the most preferred first."""
    if request.python:
        return [request.python]
    lacking = {}
    for python in request.pythons:
        pins = [pin for pin in request.pins if marker_holds(pin.marker, python, request.arch)]
        lacking[python] = (not pins, sum(not has_wheel(pin, python, catalog) for pin in pins))
    return [python for python in lacking if lacking[python] == min(lacking.values())]


def _on(python: str, request: Request) -> Request:
    """With the pins whose markers hold."""

    def applying(pins: Iterable[Pin]) -> tuple[Pin, ...]:
        holding = (pin for pin in pins if marker_holds(pin.marker, python, request.arch))
        return one_for_each_package(replace(pin, marker="") for pin in holding)

    pins = applying(request.pins)
    unreadable = [m for m in request.unreadable if marker_holds(m.pin.marker, python, request.arch)]
    if not (pins or unreadable):
        raise BadInput("no pin applies to Linux with this Python.", "check their markers.")
    overrides, constraints = applying(request.overrides), applying(request.constraints)
    forced = {pin.name: pin for pin in overrides}
    pins = tuple(replace(forced.get(pin.name, pin), extras=pin.extras) for pin in pins)
    installs = [
        replace(each, pins=applying(each.pins), constraints=applying(each.constraints))
        for each in request.installs
    ]
    return replace(
        request,
        python=python,
        pins=pins,
        unreadable=tuple(unreadable),
        overrides=overrides,
        constraints=() if installs else constraints,
        installs=tuple(installs),
    )


def _stack(request: Request) -> Stack:
    return stack_for(request, "these pins", request.python or request.pythons[0])


def _first_that_resolves(
    request: Request, catalog: Catalog, progress: Progress
) -> tuple[Request, Resolution]:
    """An abi3 wheel takes any Python, so its dependencies have the last word."""
    outcomes: list[tuple[Request, Resolution] | Broken] = []
    for python in fitting_pythons(request, catalog):
        own = _on(python, request)
        try:
            resolution = _resolve(own, catalog, progress)
        except Broken as error:
            outcomes.append(error)
            if isinstance(error, OtherPython):
                continue
            break
        if resolution.suits_python:
            return own, resolution
        outcomes.append((own, resolution))
    if isinstance(outcomes[0], Broken):
        raise outcomes[0]
    return outcomes[0]


def from_pins(request: Request, progress: Progress) -> Subject:
    sources = read_sources(Path())
    catalog = Catalog(_stack(request), sources)
    try:
        prefetch([*request.pins, *(mention.pin for mention in request.of_conda)], catalog)
        request, resolution = _first_that_resolves(request, catalog, progress)
        request = _as_left_by_its_installs(request, resolution)
        read = _read(request, resolution, catalog, progress)
    except (Broken, Unavailable) as error:
        request = _on(_stack(request).python, request)
        read = _all_unread(_stack(request), error)
    for mention in request.unreadable:
        read.packages[mention.name] = Package(mention.name, mention.pin.version or "", None)
        why, fix = f"{mention.name} {mention.unread}.", mention.fix or _NAME_ITS_WHEEL
        read.unread[mention.name] = Unread(why, fix)
    stack = _stack(request)
    installation = Installation(
        stack,
        read.packages,
        System(glibc=request.glibc, libraries=COMMON_LIBRARIES, nvcc=request.nvcc),
        is_image=False,
        dtype=request.dtype,
        unread=read.unread,
        listed=request.listed,
        is_whole=request.is_whole or bool(request.installs or request.excluded),
    )

    def runner() -> Runner:
        from smokehouse.run.install import install
        from smokehouse.run.runners.host import HostRunner
        from smokehouse.run.toolkit import toolkit_for_check

        if read.unread:
            why, fix = next(iter(read.unread.values()))
            raise Unavailable(f"the stack cannot be installed as it is. {why}", fix)
        venv = install(sorted(read.wheels, key=lambda w: w.name), stack.python, catalog, progress)
        toolkit = toolkit_for_check(venv, True, installation.versions, stack, catalog, progress)
        return HostRunner(venv, toolkit=toolkit)

    names = [*map(str, request.pins), *(mention.name for mention in request.unreadable)]
    understood = {"packages": ", ".join(names), "as-of": read.as_of}
    doubted = _unconfigured(request.indexes, sources)
    return Subject(installation, runner, understood, doubted, read.wheels, request.remarks)


def _findable(pin: Pin, python: str, catalog: Catalog) -> Pin | None:
    """The default index may have torch 2.3.0+cu121 as 2.3.0. The wheel itself will tell."""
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


def _resolve_in_turn(request: Request, catalog: Catalog, progress: Progress) -> Resolution:
    """As pip does, each command meets its own pins, whatever that breaks of the earlier ones'."""
    wheels: dict[str, Wheel] = {}
    last = Resolution((), None, ())
    for install in request.installs:
        named = {pin.name for pin in install.pins}
        wheels = {name: wheel for name, wheel in wheels.items() if name not in install.removes}
        if not named:
            continue
        staying = wheels.keys() - named if install.upgrades else wheels.keys()
        own = replace(request, pins=install.pins, constraints=install.constraints, installs=())
        last = _resolve(own, catalog, progress, {name: wheels[name].version for name in staying})
        wheels |= {w.name: w for w in last.wheels if install.has_dependencies or w.name in named}
    return replace(last, wheels=tuple(wheels[name] for name in sorted(wheels)))


def _as_left_by_its_installs(request: Request, resolution: Resolution) -> Request:
    """A later command may have replaced what an earlier one pinned."""
    versions = {wheel.name: wheel.version for wheel in resolution.wheels}
    pins, remarks = [], list(request.remarks)
    for pin in request.pins:
        allowed = SpecifierSet(
            f"=={pin.version}".partition("+")[0] if pin.version else pin.specifier
        )
        version = versions.get(pin.name)
        if request.installs and version and not allowed.contains(version, prereleases=True):
            remarks.append(f"{pin}, which a later install replaces with {version}")
            pin = Pin(pin.name, f"=={version}")
        pins.append(pin)
    return replace(request, pins=tuple(pins), remarks=tuple(remarks))


def _resolve(
    request: Request,
    catalog: Catalog,
    progress: Progress,
    installed: Mapping[str, str] | None = None,
) -> Resolution:
    if request.installs:
        return _resolve_in_turn(request, catalog, progress)
    stack = _stack(request)
    found = {pin: _findable(pin, stack.python, catalog) for pin in request.pins}
    pins = [pin for pin in found.values() if pin]
    absent = [*request.excluded, *(mention.name for mention in request.unreadable)]
    absent += [pin.name for pin, findable in found.items() if not findable]
    glibc = request.glibc or NEWEST_GLIBC
    if not all(pin.file or offers_for(pin, stack.python, catalog, glibc) for pin in pins):
        glibc = NEWEST_GLIBC  # The glibc rule will say what that costs.
    of_conda = {each.name: each.pin for each in request.of_conda if not stack.pin(each.name)}
    versions = [p for p in of_conda.values() if p.specifier and has_wheel(p, stack.python, catalog)]
    versions += request.overrides
    keep = frozenset[str]().union(*request.hashes.values())
    with progress.step("Resolving"):
        return resolve_leniently(
            pins, absent, glibc, stack, catalog, versions=versions, keep=keep, installed=installed
        )


def _read(request: Request, resolution: Resolution, catalog: Catalog, progress: Progress) -> _Read:
    stack = _stack(request)
    wheels = tuple(w for w in resolution.wheels if stack.pin(w.name) or not request.is_whole)
    packages, unread = read_packages(wheels, catalog, progress)
    if not (request.is_whole or request.installs):
        pins = tuple(_with_wanted_extras(pin, packages) for pin in request.pins)
        if pins != request.pins:
            request = replace(request, pins=pins)
            return _read(request, _resolve(request, catalog, progress), catalog, progress)
    hashes = {wheel.name: wheel.sha256 for wheel in wheels}
    for pin in request.pins:
        findable, package = _findable(pin, stack.python, catalog), packages.get(pin.name)
        is_another_build = (
            findable != pin and package and package.build_info("version") != pin.version
        )
        locked = request.hashes.get(pin.name)
        if not findable or is_another_build:
            why = f"The index has no wheel of {pin} for Python {stack.python} on {stack.arch}."
            unread[pin.name] = Unread(why, _NAME_ITS_WHEEL)
        elif findable == pin and locked and hashes.get(pin.name) not in locked:
            why = f"The index's wheel of {pin} is not one that the lock names."
            unread[pin.name] = Unread(why, _NAME_ITS_WHEEL)
        if pin.name in unread:
            packages[pin.name] = Package(pin.name, pin.version or "", None)
    return _Read(packages, unread, str(resolution.as_of or "today"), wheels)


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
