"""Make a stack's lock from the one before it, moving only what was asked to move."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

from packaging.utils import canonicalize_name

from smokehouse.errors import BadInput, Broken, suggest
from smokehouse.hardware.systems import first_snapshot, glibc_of
from smokehouse.hardware.targets import X86
from smokehouse.lock import system
from smokehouse.lock.dates import day_after_newest_pin, today, uploaded_after
from smokehouse.lock.dependencies import DependencyBuilder, SdistBuilder
from smokehouse.lock.explain import explain
from smokehouse.lock.lockfile import Entry, Lock, inputs_of
from smokehouse.lock.patches import with_patches
from smokehouse.lock.resolve import INSTALLERS
from smokehouse.lock.source import at_run_time, sdist_for, source_entry
from smokehouse.lock.uv import ResolverInput, Unresolved
from smokehouse.matrix.pins import PIN_KEYS
from smokehouse.matrix.stack import Stack
from smokehouse.models import revision_of
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.wheel import Source

_NOT_OF_PACKAGES = {"base", "models", "patches", "compat", "toolkit"}  # settings that move no wheel


@dataclass(frozen=True)
class Upgrade:
    everything: bool = False
    packages: frozenset[str] = frozenset()
    system: bool = False
    default_base: str | None = None  # for a stack that names none


def upgrades_for(locks: Sequence[Lock | None], asked: Upgrade) -> list[Upgrade]:
    """For each lock, what was asked less the packages that it lacks. Some lock must have each."""
    names = frozenset(PIN_KEYS.get(name, name) for name in map(canonicalize_name, asked.packages))
    held = [lock.names if lock else frozenset() for lock in locks]
    locked = frozenset().union(*held)
    if unknown := min(names - locked, default=None):
        fix = suggest(unknown, locked) if locked else "lock without --upgrade-package first."
        raise BadInput(f"no selected lock has {unknown}.", fix)
    return [replace(asked, packages=names & own) for own in held]


def updated_lock(
    stack: Stack, catalog: Catalog, old: Lock | None, upgrade: Upgrade, sdist_builder: SdistBuilder
) -> Lock:
    inputs = inputs_of(stack)
    before = old.inputs if old else {}
    changed = {key for key in {*inputs, *before} if inputs.get(key) != before.get(key)}
    moves_system = upgrade.everything or upgrade.system
    same_arch = None if "arch" in changed else old
    held = None if moves_system else same_arch  # the lock whose system stays
    if old and not moves_system and "base" not in changed:
        base = old.base
    else:
        base = system.base_by_digest(stack, upgrade.default_base)
    facts = system.facts_of_base(stack, base, same_arch)
    glibc = facts.glibc if facts else glibc_of(stack.base)
    as_of = _as_of(stack, catalog, old, bool(changed - _NOT_OF_PACKAGES), upgrade.everything)
    wanted = ResolverInput(
        stack.python, glibc, stack.pins, as_of, stack.overrides, tuple(stack.omit), arch=stack.arch
    )
    if old and old.platform != wanted.platform:
        changed.add("platform")
    earliest = first_snapshot(stack.base, facts)
    python = system.python_for(stack, facts, held)
    keeps_installer = old and stack.arch in old.installer.file and not upgrade.everything
    # A dependency with no wheel is built on this much of the lock.
    draft = Lock(
        stack=stack.name,
        inputs=inputs,
        python=stack.python,
        platform=wanted.platform,
        arch=None if stack.arch == X86 else stack.arch,
        as_of=as_of,
        base=base,
        apt_snapshot=today() if old and moves_system else _snapshot(as_of, old, earliest),
        installer=old.installer if old and keeps_installer else INSTALLERS[stack.arch],
        packages=(),
        models=_models(stack, None if upgrade.everything else old),
        conda=tuple(python) or None,
        system=facts,
    )
    has_built = old and any(wheel.built_from for wheel in old.wheels)
    if old and has_built and (old.base, old.apt_snapshot) != (base, draft.apt_snapshot):
        changed.add("compiler")  # The old wheels could not be built again.
    if old and not (changed - _NOT_OF_PACKAGES or upgrade.everything or upgrade.packages):
        packages, past_date = old.packages, old.past_date
    else:
        builder = DependencyBuilder(stack, draft, catalog, sdist_builder)
        packages, past_date = _packages(wanted, builder, old, changed - _NOT_OF_PACKAGES, upgrade)
    if "patches" in changed or (stack.patches and not (old and packages == old.packages)):
        packages = with_patches(packages, stack, catalog)
    versions = {entry.name: entry.version for entry in packages}
    conda = (
        *python,
        *system.compat_for(stack, glibc, None if "compat" in changed else held),
        *system.toolkit_for(stack, versions, glibc, held),
    )
    resolved = {"packages": packages, "past_date": past_date, "conda": conda or None}
    return draft.model_copy(update=resolved)


def _models(stack: Stack, old: Lock | None) -> dict[str, str] | None:
    held = (old and old.models) or {}
    return {name: held.get(name) or revision_of(name) for name in stack.hub_models} or None


def _as_of(
    stack: Stack, catalog: Catalog, old: Lock | None, changed: bool, upgrading: bool
) -> date | None:
    written = stack.as_of
    if written != "auto":
        return None if written == "none" else written
    if old and not (changed or upgrading):
        return old.as_of
    kept = old.as_of if old and not upgrading else None
    return day_after_newest_pin(stack, catalog) or kept or today()


def _snapshot(as_of: date | None, old: Lock | None, earliest: date) -> date:
    if old and (as_of is None or as_of == old.as_of):
        return old.apt_snapshot
    day = min(max(as_of or today(), earliest), today())  # A future snapshot would keep changing.
    was_upgraded = old and old.as_of and old.apt_snapshot > max(old.as_of, earliest)
    return max(day, old.apt_snapshot) if old and was_upgraded else day


def _packages(
    wanted: ResolverInput,
    builder: DependencyBuilder,
    old: Lock | None,
    changed: set[str],
    upgrade: Upgrade,
) -> tuple[tuple[Entry, ...], dict[str, date]]:
    stack, catalog = builder.stack, builder.catalog
    # To move the date is to ask for what that date gives.
    is_fresh = upgrade.everything or ("as-of" in changed and wanted.as_of is not None)
    held = []
    if old and not is_fresh:
        held = [entry for entry in old.packages if entry.name not in upgrade.packages]
    later = {**(old.past_date if old else {}), **dict.fromkeys(upgrade.packages, today())}
    later = {name: day for name, day in later.items() if wanted.as_of and day > wanted.as_of}
    versions = {wheel.name: wheel.version for wheel in held}
    exact = tuple(f"{name}=={version}" for name, version in versions.items() if not changed)
    bounds = (pin.requirement() for pin in stack.constraints)
    wanted = replace(wanted, preferred=versions, constraints=(*bounds, *exact), later=later)
    try:
        is_same_compiler = changed.isdisjoint({"compiler", "python"})
        packages = _resolve(wanted, builder, held, is_same_compiler)
    except Unresolved as failure:
        raise explain(failure, wanted, stack, catalog) from None
    _refuse_changed_bytes(held if "indexes" not in changed else [], packages, stack)
    past_date = {
        wheel.name: later[wheel.name]
        for wheel in packages
        if wheel.name in later and wanted.as_of
        if uploaded_after(wanted.as_of, wheel.name, wheel.file, catalog)
    }
    return packages, past_date


def _resolve(
    wanted: ResolverInput, builder: DependencyBuilder, held: list[Entry], is_same_compiler: bool
) -> tuple[Entry, ...]:
    stack, catalog = builder.stack, builder.catalog
    old = next((entry for entry in held if isinstance(entry, Source)), None)
    if not (sdist := sdist_for(stack, catalog, wanted.as_of, old)):
        return builder.resolve(wanted, held, is_same_compiler)
    wheels = builder.resolve(at_run_time(wanted, sdist, stack), held, is_same_compiler)
    entries: list[Entry] = [wheel for wheel in wheels if wheel.name != "vllm"]
    entries.append(source_entry(wanted, sdist, stack, catalog, wheels, old))
    return tuple(sorted(entries, key=lambda entry: entry.name))


def _refuse_changed_bytes(held: list[Entry], packages: tuple[Entry, ...], stack: Stack) -> None:
    """A file on an index never changes, so one that did is not followed without being asked."""
    hashes = {e.file: e.sha256 for e in held if e.kind == "source" or not e.built_from}
    for wheel in packages:
        pin = stack.pin(wheel.name)
        if hashes.get(wheel.file, wheel.sha256) != wheel.sha256 and not (pin and pin.file):
            fix = f"find out why. If you trust the new file, add --upgrade-package {wheel.name}."
            raise Broken(f"{wheel.file} now has other bytes than the locked ones.", fix)
