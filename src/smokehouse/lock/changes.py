"""What moved between two locks, and what a user should know of the new one."""

from collections.abc import Iterator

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
    for name, commit in (new.models or {}).items():
        settings[name] = ((old.models or {}).get(name), commit)
    lines = [f"{key} {was} → {now}" for key, (was, now) in settings.items() if was != now]
    was_added, is_added = ({p.name: p.version for p in lock.conda or ()} for lock in (old, new))
    for name in sorted({*was_added, *is_added}):
        if was_added.get(name) != is_added.get(name):
            lines.append(f"conda's {name} {was_added.get(name)} → {is_added.get(name)}")
    if old.system != new.system and old.base == new.base:
        lines.append("the base is now read")
    before, after = ({wheel.name: wheel for wheel in lock.packages} for lock in (old, new))
    for name in sorted({*before, *after}):
        if name not in before:
            lines.append(f"+ {name} {after[name].version}")
        elif name not in after:
            lines.append(f"- {name} {before[name].version}")
        elif before[name].version != after[name].version:
            lines.append(f"{name} {before[name].version} → {after[name].version}")
        elif before[name].sha256 != after[name].sha256:
            lines.append(f"{name} {after[name].version} is now other bytes: {after[name].file}")
        elif before[name] != after[name] and after[name].kind == "wheel":
            lines.append(f"{name} {after[name].version} now has other patches")
        elif before[name] != after[name]:
            lines.append(f"{name} {after[name].version} is now built another way")
    return lines


def remarks(stack: Stack, old: Lock | None, new: Lock, upgrade: Upgrade) -> Iterator[str]:
    if new.conda_part("python") and not (old and old.conda_part("python")):
        yield f"The base has no whole Python {stack.python}, so conda-forge's is added."
    if stack.can_be_built and not (new.system or is_official(stack.base)):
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
    has_snapshot = stack.can_be_built and new.takes_apt
    if has_snapshot and (age := (today() - new.apt_snapshot).days) > _OLD_SNAPSHOT_DAYS:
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
