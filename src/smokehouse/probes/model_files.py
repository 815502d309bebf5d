"""A checksum of a model's folder. The probes and the gate must arrive at the same one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

_CHUNK = 2**20


def files_in(folder: Path) -> Iterator[Path]:
    """In a fixed order. Hidden ones are the bookkeeping of git and of download tools."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from files_in(path)


def checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in files_in(folder):
        digest.update(ascii((path.relative_to(folder).as_posix(), path.stat().st_size)).encode())
        with path.open("rb") as stream:
            while chunk := stream.read(_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()
