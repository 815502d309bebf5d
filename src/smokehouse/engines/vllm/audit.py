"""Audit a vLLM stack: gather its wheels' facts, and apply every rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

from smokehouse.audit.findings import Report, entry_for, keep_report, kept_report
from smokehouse.audit.installation import Installation
from smokehouse.audit.package import Package, Unread
from smokehouse.audit.rules import base, dispatch, imports, kernels, linking, versions
from smokehouse.audit.run import apply_rules
from smokehouse.engines.vllm.rules import backends, calls, settings, toolchain
from smokehouse.engines.vllm.rules.deployment import VllmDeployment
from smokehouse.engines.vllm.rules.wheel import VllmWheel, reading_of
from smokehouse.errors import SmokehouseError
from smokehouse.facts.archive import InMemory
from smokehouse.facts.extract import with_files
from smokehouse.facts.gather import Outcome, Wanted, gather
from smokehouse.facts.model import Facts
from smokehouse.hardware.systems import System, profile_of, profile_of_base
from smokehouse.hardware.targets import Target
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.portable.edits import edited
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import stored_path
from smokehouse.wheels.wheel import Source, Wheel

Read = tuple[dict[str, Package], dict[str, Unread]]  # every package, and why any was not read

# Within a severity, findings keep this order: a cause before what follows from it.
RULES = (
    base.base,
    linking.defective_library,
    backends.device,
    backends.backend,
    backends.isa,
    kernels.driver,
    kernels.kernel_arch,
    dispatch.dispatch,
    dispatch.no_build_for_cuda,
    linking.symbol,
    linking.library,
    linking.opened_library,
    linking.glibc,
    calls.op,
    calls.absent_module,
    imports.syntax,
    imports.own_modules,
    imports.absent_packages,
    imports.names,
    calls.other_imports,
    calls.registered_lazily,
    settings.flag,
    settings.variable,
    versions.companion,
    linking.file_clash,
    calls.layout,
    linking.unfound_library,
    kernels.ptx_driver,
    toolchain.flashinfer_toolchain,
    toolchain.triton_toolchain,
    toolchain.system_toolchain,
    toolchain.torch_toolchain,
    versions.requirement,
)


def judge(installation: Installation, targets: Sequence[Target], day: date) -> Report:
    vllm = installation.packages.get("vllm")
    wheel = VllmWheel(installation, vllm.facts) if vllm and vllm.facts else None
    deployments = [VllmDeployment(installation, target, wheel) for target in targets]
    return apply_rules(RULES, deployments, day)


def read_packages(wheels: Sequence[Wheel], catalog: Catalog, progress: Progress) -> Read:
    return read_stacks([(wheels, catalog)], progress)[0]


def read_stacks(
    stacks: Sequence[tuple[Sequence[Wheel], Catalog]], progress: Progress
) -> list[Read]:
    """Together they keep all cores busy, and a wheel that they share is read once."""
    catalogs = {_wanted(wheel, own.arch): own for wheels, own in stacks for wheel in wheels}
    found = gather(catalogs, progress)
    return [_packages_of(wheels, found, catalog.arch) for wheels, catalog in stacks]


def _wanted(wheel: Wheel, arch: str) -> Wanted:
    return Wanted(wheel, reading_of(wheel.name, arch))


def _packages_of(wheels: Sequence[Wheel], found: Mapping[Wanted, Outcome], arch: str) -> Read:
    packages, unread = {}, {}
    for wheel in wheels:
        name, outcome = wheel.name, found[_wanted(wheel, arch)]
        if isinstance(outcome, SmokehouseError):
            why = f"{name} {wheel.version} was not read: {outcome.message}"
            packages[name] = Package(name, wheel.version, None)
            unread[name] = Unread(why, outcome.fix)
        else:
            packages[name] = _as_patched(wheel, outcome, arch)
    return packages, unread


def _as_patched(wheel: Wheel, facts: Facts, arch: str) -> Package:
    package = Package(wheel.name, wheel.version, facts)
    if not wheel.patched:
        return package
    members = [
        InMemory(file.path, edited(package.text_of(file.path).encode(), file.edits))
        for file in wheel.patched.files
        if file.path in package.python or file.path not in package.files  # Tests are not read.
    ]
    patched = with_files(wheel.name, reading_of(wheel.name, arch), facts, members)
    return replace(package, facts=patched)


def system_of(stack: Stack, lock: Lock | None) -> System:
    """With no lock, the one that locking would most likely give."""
    is_customised = bool(stack.template or stack.env.keys() & {"LD_LIBRARY_PATH", "CUDA_HOME"})
    apt = (*stack.apt, *stack.own_apt)
    if lock and lock.system:
        system = profile_of_base(lock.system, apt, is_customised)
    else:
        system = profile_of(stack.base, apt, is_customised)
    if lock:
        return replace(system, compat=lock.compat, toolkit=lock.toolkit)
    return system


def judge_image(
    stack: Stack,
    packages: Mapping[str, Package],
    unread: Mapping[str, Unread],
    targets: Sequence[Target],
    lock: Lock | None = None,
) -> Report:
    """The packages as they would be in the stack's image."""
    system = system_of(stack, lock)
    installation = Installation(stack, packages, system, is_image=True, unread=unread)
    return judge(installation, targets, today())


def audit_image(
    stack: Stack,
    lock: Lock,
    built: Wheel | None,
    targets: Sequence[Target],
    catalog: Catalog,
    progress: Progress,
) -> Report:
    """`built` is what the lock's source gave."""
    entries = lock.installed(built)
    wheels = [entry for entry in entries if isinstance(entry, Wheel)]
    # A wheel that has come into the store since can now be verified.
    stored = [stored_path(wheel).exists() for wheel in wheels]
    kept_at = entry_for(stack, lock.checksum, built, targets, stored)
    if report := kept_report(kept_at):
        return report
    packages, unread = read_packages(wheels, catalog, progress)
    for source in (entry for entry in entries if isinstance(entry, Source)):
        packages[source.name] = Package(source.name, source.version, None)
        unread[source.name] = Unread(
            f"{source.name} {source.version} is audited once it is built, and this machine has "
            "no wheel of it.",
            f"run `smokehouse build {stack.name}`.",
        )
    report = judge_image(stack, packages, unread, targets, lock)
    keep_report(kept_at, report, sum(wheel.size for wheel in wheels))
    return report
