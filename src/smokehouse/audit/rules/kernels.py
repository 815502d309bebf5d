"""`kernel-arch`, `driver` and `ptx-driver`: whether the stack's GPU code runs on the target."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.linkage import Binary, ptx_needed
from smokehouse.errors import first_few
from smokehouse.facts.model import Code, Units
from smokehouse.hardware import cuda
from smokehouse.hardware.compat import is_of_a_workstation
from smokehouse.hardware.systems import numbers
from smokehouse.portable.compat import obstacle

_OF_THE_CARD = "driver"  # in place of a package


def _with_kernels(deployment: Deployment) -> Iterator[tuple[Binary, bool]]:
    """Each loadable library that has kernels, and whether the default path launches them."""
    if not deployment.target.is_gpu:
        return
    for binary, is_loaded in deployment.loadable.items():
        if binary.library.units:
            if binary.package.name in deployment.installation.kernel_wheels:
                yield binary, not deployment.has_other_build(binary)
            else:
                yield binary, is_loaded and deployment.launches(binary)


def _spelled(code: Code) -> str:
    return f"sm{code.architecture}{code.suffix}" + (" PTX" if code.ptx else "")


def kernel_arch(deployment: Deployment) -> Iterator[Finding]:
    target, reported = deployment.target, set()
    for binary, is_launched in _with_kernels(deployment):
        name, codes = binary.package.name, binary.general_units.codes
        if binary.runs_on(target.capability) or name in reported:
            continue
        if not (is_launched or deployment.is_commonly_used(binary)):
            continue
        reported.add(name)
        direction = "an earlier" if target.capability < codes[0].architecture else "a later"
        yield Finding(
            "kernel-arch",
            error_if(is_launched),
            name,
            f"{binary} has no code that runs on {target}. "
            f"Its general kernels are built for {', '.join(dict.fromkeys(map(_spelled, codes)))}.",
            f"try {direction} {name}, or a build of it for {target}; or drop the target.",
        )


class _DriverFloor(NamedTuple):
    version: str
    package: str
    reason: str


def _floor_of_runtime(major: str, package: str, subject: str) -> _DriverFloor:
    reason = f"{subject} is built for CUDA {major}, which"
    return _DriverFloor(cuda.driver_for_runtime(int(major)), package, reason)


def _floors_of_functions(binary: Binary) -> Iterator[_DriverFloor]:
    """Python binds every symbol as it loads a library, even of functions that are never called."""
    if not any(need.startswith("libcuda.so") for need in binary.library.needed):
        return
    drivers = {name: cuda.driver_for_function(name) or "0" for name in binary.library.imports}
    newest = max(drivers.values(), key=numbers, default="0")
    if newest != "0":
        names = first_few(sorted(name for name in drivers if drivers[name] == newest), 8)
        yield _DriverFloor(newest, binary.package.name, f"{binary} links to {names}, which")


def _driver_floors(deployment: Deployment) -> Iterator[_DriverFloor]:
    target = deployment.target
    if not target.is_gpu:
        return
    for binary in deployment.required:
        for need in (binary.library.soname, *binary.library.needed):
            if found := re.match(r"libcudart(?:-\w+)?\.so\.(\d+)", need):
                yield _floor_of_runtime(found[1], binary.package.name, str(binary))
        yield from _floors_of_functions(binary)
    for package in deployment.packages.values():
        found = re.search(r"\+cu(\d\d)\d", package.version)
        if found and not package.facts and package.name in deployment.used_packages:
            subject = f"{package} was not read. By its version number it"
            yield _floor_of_runtime(found[1], package.name, subject)
    if version := cuda.driver_for_capability(target.capability):
        yield _DriverFloor(version, _OF_THE_CARD, str(target))


def oldest_driver(deployment: Deployment) -> str | None:
    """For the default path and the promised backends. Optional kernels may need a later one."""
    versions = [floor.version for floor in _driver_floors(deployment)]
    for binary, is_launched in _with_kernels(deployment):
        if is_launched and (isa := ptx_needed(binary.general_units, deployment.target.capability)):
            versions.append(cuda.driver_for_ptx(isa))
    needed = max(versions, key=numbers, default=None)
    if not (needed and deployment.installation.stack.compat):
        return needed
    branches = map(str, deployment.installation.offered_compat["branches"])
    lifted = (branch for branch in branches if _compat_reaches(deployment, branch, needed))
    return min([needed, *lifted], key=numbers)


def _compat_reaches(deployment: Deployment, driver: str, needed: str) -> bool:
    """The host's own driver must still know the card."""
    for_the_card = cuda.driver_for_capability(deployment.target.capability) or "0"
    if cuda.is_older(driver, for_the_card) or not deployment.fits_compat(driver):
        return False
    return not cuda.is_older(deployment.installation.offered_compat["version"], needed)


def _with_compat(deployment: Deployment, needed: str, fix: str) -> tuple[str, str]:
    """What to add to the message about a driver that is too old, and the whole fix."""
    installation, host = deployment.installation, deployment.host_driver or ""
    if installation.stack.compat:
        causes = (obstacle(installation.offered_compat, host, card) for card in deployment.cards)
        return next((f" {cause}." for cause in causes if cause), ""), fix
    if _compat_reaches(deployment, host, needed):
        way = "`compat: true` to the stack" if installation.is_image else "--compat"
        return "", f"add {way}, for NVIDIA's forward-compatible libraries; or {fix}"
    return "", fix


def driver(deployment: Deployment) -> Iterator[Finding]:
    if not (deployment.driver and deployment.host_driver and deployment.target.is_gpu):
        return
    if deployment.driver != deployment.host_driver:
        for card in filter(is_of_a_workstation, deployment.cards):
            message = (
                f"Driver {deployment.host_driver} serves only through the forward-compatible "
                f"libraries. NVIDIA supports them on some workstation cards, and the {card} may "
                "not be one."
            )
            fix = "run the forward rung on that card, or upgrade its driver."
            yield Finding("driver", "warning", _OF_THE_CARD, message, fix)
    optional = (binary for binary, is_required in deployment.loadable.items() if not is_required)
    of_optional = (floor for binary in optional for floor in _floors_of_functions(binary))
    for floors, is_required in ((_driver_floors(deployment), True), (of_optional, False)):
        unmet = []
        for each in floors:
            met_by = deployment.host_driver if each.package == _OF_THE_CARD else deployment.driver
            if cuda.is_older(met_by, each.version):
                unmet.append(each)
        if floor := max(unmet, key=lambda each: numbers(each.version), default=None):
            fix = "upgrade the driver, or let `smokehouse suggest` find a stack that fits it."
            remark, fix = _with_compat(deployment, floor.version, fix)
            message = f"{floor.reason} needs driver {floor.version} or later. "
            message += f"The driver is {deployment.host_driver}.{remark}"
            message += "" if is_required else " The default path does not load it."
            yield Finding("driver", error_if(is_required), floor.package, message, fix)
            return


def _beyond_the_driver(binary: Binary, capability: int, version: str) -> dict[Units, int]:
    """The units that reach the GPU only as PTX which the driver cannot compile, with its ISA."""
    too_new = {}
    for units in binary.library.units:
        isa = ptx_needed(units, capability)
        if isa and cuda.is_older(version, cuda.driver_for_ptx(isa)):
            too_new[units] = isa
    return too_new


def ptx_driver(deployment: Deployment) -> Iterator[Finding]:
    if not deployment.driver:
        return
    affected: dict[tuple[str, bool], dict[Binary, dict[Units, int]]] = defaultdict(dict)
    for binary, is_launched in _with_kernels(deployment):
        name = binary.package.name
        is_named = name in deployment.installation.named or binary.package is deployment.server
        too_new = _beyond_the_driver(binary, deployment.target.capability, deployment.driver)
        if too_new and (is_launched or is_named):
            is_fatal = is_launched and binary.general_units in too_new
            affected[name, is_fatal][binary] = too_new
    for (name, is_fatal), libraries in affected.items():
        isa = max(max(too_new.values()) for too_new in libraries.values())
        shares = [_share(binary, too_new) for binary, too_new in libraries.items()]
        message = (
            f"Kernel files of {deployment.packages[name]} reach this GPU only as PTX {isa / 10}, "
            f"which driver {deployment.driver} cannot compile: {first_few(shares, 6)}."
        )
        fix = f"upgrade the driver to {cuda.driver_for_ptx(isa)} or later"
        remark, fix = _with_compat(deployment, cuda.driver_for_ptx(isa), fix)
        if is_fatal:
            yield Finding("ptx-driver", "error", name, message + remark, f"{fix}.")
        else:
            message += " The default path does without them."
            fix += ", if you serve quantised, MoE or vision models."
            yield Finding("ptx-driver", "warning", name, message, fix)


def _share(binary: Binary, too_new: dict[Units, int]) -> str:
    count = sum(units.number for units in too_new)
    total = sum(units.number for units in binary.library.units)
    return f"{count} of {total} in {binary.library.path}"
