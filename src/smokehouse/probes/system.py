"""The image's system is what the audit took it to be."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
from pathlib import Path
from typing import Any

from .outcome import Failed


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


def run(expect: dict[str, Any]) -> str:
    have = {"glibc": (os.confstr("CS_GNU_LIBC_VERSION") or "0").split()[-1], "glibcxx": _glibcxx()}
    problems = [
        f"{name} is {version}, not {expect[name]}"
        for name, version in have.items()
        if expect[name] and _numbers(version) < _numbers(expect[name])
    ]
    problems += [f"{name} is missing" for name in expect["libraries"] if not _loads(name)]
    problems += [f"{name} is missing" for name in ("gcc", "g++") if not shutil.which(name)]
    if problems:
        raise Failed(
            f"the audit assumed another system: {'; '.join(problems)}.",
            "build on the base that the matrix names, or name this one there.",
        )
    return f"glibc {have['glibc']}, GLIBCXX {have['glibcxx']} and g++, as the audit assumed."
