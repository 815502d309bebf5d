"""A card that was built once is used again, until anything that went into it changes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from .build import SOURCE, build_card, compiler_macros, libraries_to_replace
from .description import Card

_SOURCES = ("c/**/*.[ch]", "api/*.txt", "build.py", "description.py", "compute/sitecustomize.py")


def _checksum(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _real_libraries(packages: Path) -> list[tuple[str, int, int]]:
    """Those that the card takes the place of, or looks into."""
    others = ("torch/lib/libc10_cuda.so", "triton/__init__.py", "nvidia_cutlass_dsl/**/lib/*.so")
    paths = list(libraries_to_replace(packages).values())
    paths += [path for pattern in others for path in sorted(packages.glob(pattern))]
    return [(str(path), path.stat().st_size, int(path.stat().st_mtime)) for path in paths]


def kept_card(
    card: Card,
    packages: Path,
    cache: Path,
    while_building: Callable[
        [], contextlib.AbstractContextManager[object]
    ] = contextlib.nullcontext,
) -> Path:
    """Its folder. The libraries name each other by their paths, so it is built in its place."""
    files = [path for pattern in _SOURCES for path in sorted(SOURCE.parent.glob(pattern))]
    code = _checksum(compiler_macros(cache), [path.read_bytes() for path in files])
    folder = cache / f"card-{_checksum(code, card, cache, _real_libraries(packages))}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            shutil.rmtree(folder, ignore_errors=True)
            with while_building():
                build_card(card, packages, folder, executor=cache / f"executor-{code}.so")
            (folder / "built").touch()
    return folder
