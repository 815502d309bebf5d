"""The image's system is what the audit took it to be."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
from pathlib import Path

from smokehouse.probes.outcome import Mismatch
from smokehouse.run.protocol import AssumedSystem, Known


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


def run(_: Known, assumed: AssumedSystem) -> str:
    have = {"glibc": (os.confstr("CS_GNU_LIBC_VERSION") or "0").split()[-1], "glibcxx": _glibcxx()}
    problems = [
        f"{name} is {have[name]}, not {wanted}"
        for name, wanted in (("glibc", assumed.glibc), ("glibcxx", assumed.glibcxx))
        if wanted and _numbers(have[name]) < _numbers(wanted)
    ]
    problems += [f"{name} is missing" for name in assumed.libraries if not _loads(name)]
    problems += [f"{name} is missing" for name in ("gcc", "g++") if not shutil.which(name)]
    if problems:
        raise Mismatch(
            f"the audit assumed another system: {'; '.join(problems)}.",
            "build on the base that the matrix names, or name this one there.",
        )
    return f"glibc {have['glibc']}, GLIBCXX {have['glibcxx']} and g++, as the audit assumed."
