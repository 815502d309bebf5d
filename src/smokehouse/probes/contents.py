"""The installed packages are the lock's, and the system is what the audit took it to be."""

from __future__ import annotations

import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import sys
from pathlib import Path

from smokehouse.probes.installed import REBUILD
from smokehouse.probes.outcome import Mismatch
from smokehouse.run.protocol import AssumedSystem, Known, Locked


def installed_versions() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", str(distribution.metadata["Name"])).lower()
        found.setdefault(name, []).append(distribution.version)
    return found


def _comparable(version: str) -> str:
    """A wheel's metadata may spell 1.0rc1 as 1.0.0-RC1, and 2024.7.4 as 2024.07.04."""
    public, _, local = version.lower().removeprefix("v").partition("+")
    parts = [part.lstrip("0") or "0" for part in re.findall(r"\d+|[a-z]+", public)]
    spelled = {"alpha": "a", "beta": "b", "c": "rc"}
    joined = ".".join(spelled.get(part, part) for part in parts)
    return re.sub(r"(\.0)+(?=\.[a-z]|$)", "", joined, count=1) + "+" + re.sub("[-_]", ".", local)


def differences(locked: dict[str, str], installed: dict[str, list[str]]) -> list[str]:
    found = []
    for name in sorted({*locked, *installed}):
        versions = " and ".join(installed.get(name, []))
        if name not in locked:
            found.append(f"{name} {versions} is installed but not locked")
        elif not versions:
            found.append(f"{name} {locked[name]} is locked but not installed")
        elif list(map(_comparable, installed[name])) != [_comparable(locked[name])]:
            found.append(f"{name} is {versions}, not {locked[name]}")
    return found


def _other_wheels(lock_file: Path, locked: Locked) -> list[str]:
    """Forks share version numbers, so the image's own copy of its lock is compared too."""
    if not lock_file.is_file():
        return [f"the image has no {lock_file}, so its wheels are unknown"]
    carried = json.loads(lock_file.read_text(encoding="utf-8"))
    found = []
    if tuple(package["sha256"] for package in carried.get("conda", ())) != locked.conda:
        found.append("its Python, toolkit or compat libraries are not the locked ones")
    for entry in carried["packages"]:
        name = entry["name"]
        is_other_build = entry.get("kind") == "source" and entry != locked.source
        if locked.hashes.get(name, entry["sha256"]) != entry["sha256"] or is_other_build:
            found.append(f"{name} was installed from another wheel than the locked one")
        elif dict(entry.get("patched", {}).get("patches", ())) != locked.patches.get(name, {}):
            found.append(f"{name} has other patches than the locked ones")
    return found


def versions(_: Known, locked: Locked) -> str:
    """The installed packages are the lock's: no more, no fewer, at the same versions."""
    problems = differences(dict(locked.versions), installed_versions())
    python = "{}.{}".format(*sys.version_info)
    if python != locked.python:
        problems.insert(0, f"Python is {python}, not {locked.python}")
    if locked.lock_file and not problems:
        problems = _other_wheels(Path(locked.lock_file), locked)
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise Mismatch("; ".join(problems[:8]) + more + ".", REBUILD)
    return f"Python {python} and all {len(locked.versions)} packages equal the lock."


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _glibcxx() -> str:
    mapped = _loads("libstdc++.so.6") and Path("/proc/self/maps").read_text(errors="replace")
    path = re.search(r"/\S+/libstdc\+\+\S+", mapped or "")
    versions = re.findall(rb"GLIBCXX_([\d.]+)", Path(path[0]).read_bytes()) if path else []
    return max((version.decode() for version in versions), key=_numbers, default="0")


def system(_: Known, assumed: AssumedSystem) -> str:
    """The image's system is what the audit took it to be."""
    have = {"glibc": (os.confstr("CS_GNU_LIBC_VERSION") or "0").split()[-1], "glibcxx": _glibcxx()}
    problems = [
        f"{name} is {have[name]}, not {wanted}"
        for name, wanted in (("glibc", assumed.glibc), ("glibcxx", assumed.glibcxx))
        if wanted and _numbers(have[name]) < _numbers(wanted)
    ]
    problems += [f"{name} is missing" for name in assumed.libraries if not _loads(name)]
    problems += [f"{name} is missing" for name in ("gcc", "g++") if not shutil.which(name)]
    if problems:
        fix = "build on the base that the matrix names, or name this one there."
        raise Mismatch(f"the audit assumed another system: {'; '.join(problems)}.", fix)
    return f"glibc {have['glibc']}, GLIBCXX {have['glibcxx']} and g++, as the audit assumed."
