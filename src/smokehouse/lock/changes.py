"""What moved between two locks, and what a user should know of the new one."""

from collections.abc import Iterator, Mapping

from smokehouse.hardware.systems import is_official, python_of
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.update import Upgrade
from smokehouse.matrix.stack import Stack

_OLD_SNAPSHOT_DAYS = 90


def changes(old: Lock, new: Lock) -> list[str]:
    settings = {
        "python": (old.python, new.python),
        "as-of": (old.as_of, new.as_of),
        "base": (old.base, new.base),
        "apt snapshot": (old.apt_snapshot, new.apt_snapshot),
        "installer": (old.installer.version, new.installer.version),
    }
    lines = [
        f"{key} {was or 'none'} → {now or 'none'}"
        for key, (was, now) in settings.items()
        if was != now
    ]
    lines += _moves(old.models or {}, new.models or {})
    lines += _moves(_conda_versions(old), _conda_versions(new))
    if old.system != new.system and old.base == new.base:
        lines.append("the base is now read")
    lines += _moves(old.versions, new.versions)
    before, after = ({wheel.name: wheel for wheel in lock.packages} for lock in (old, new))
    for name in sorted(before.keys() & after.keys()):
        was, now = before[name], after[name]
        if was == now or was.version != now.version:
            continue
        if was.sha256 != now.sha256:
            lines.append(f"{name} {now.version} is now other bytes: {now.file}")
        elif now.kind == "wheel":
            lines.append(f"{name} {now.version} now has other patches")
        else:
            lines.append(f"{name} {now.version} is now built another way")
    return lines


def _conda_versions(lock: Lock) -> dict[str, str]:
    return {f"conda's {package.name}": package.version for package in lock.conda or ()}


def _moves(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    for name in sorted({*before, *after}):
        if name not in before:
            yield f"+ {name} {after[name]}"
        elif name not in after:
            yield f"- {name} {before[name]}"
        elif before[name] != after[name]:
            yield f"{name} {before[name]} → {after[name]}"


def remarks(stack: Stack, old: Lock | None, new: Lock, upgrade: Upgrade) -> Iterator[str]:
    if new.conda_part("python") and not (old and old.conda_part("python")):
        yield f"The base has no whole Python {stack.python}, so conda-forge's is added."
    if not (new.system or is_official(stack.base)):
        yield (
            f"{stack.where('base')}: the base was not read from its registry, so it is taken for "
            "a Debian that has the Python. Check `docker login`, and lock again."
        )
    if not new.system and (has := python_of(stack.base)) not in (None, stack.python):
        yield (
            f"{stack.where('base')}: the base has Python {has}, and {stack.name} is locked for "
            f'{stack.python}, so its image will not build. Write `python: "{has}"`, or name a base '
            f"with {stack.python}."
        )
    if new.takes_apt and (age := (today() - new.apt_snapshot).days) > _OLD_SNAPSHOT_DAYS:
        yield (
            f"The system packages of {stack.name} are those of {new.apt_snapshot}, and lack "
            f"{age // 30} months of security fixes. `lock --upgrade-system` moves them alone."
        )
    for name in sorted(upgrade.packages):
        if old and old.package(name) == new.package(name):
            yield (
                f"{name} is the newest that fits its pin and the rest of the lock. "
                "If it must move together with another package, name both."
            )
    if upgrade.everything and old and new.as_of and old.packages == new.packages:
        yield f"The wheels are the newest of {new.as_of}. For later ones, move `as-of`."
    for wheel in new.packages:
        if ".dev" in wheel.version and not stack.pin(wheel.name) and new != old:
            yield (
                f"{wheel.name} {wheel.version} is a development release that nothing in the "
                "matrix asks for. uv takes one when no real release fits; pin it to see why."
            )
