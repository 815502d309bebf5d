"""Atomic writes, hashes, and the cache folder."""

import atexit
import functools
import hashlib
import os
import secrets
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from smokehouse.errors import BadInput

CHUNK = 2**20
PACKAGE = Path(__file__).parent
_OURS = ".made-by-smokehouse"
IN_USE = ".in-use"  # locked while a scratch folder's process lives


def cache_folder() -> Path:
    """A folder that holds nothing but ours. SMOKEHOUSE_CACHE may name a disk that holds more."""
    chosen = os.environ.get("SMOKEHOUSE_CACHE")
    folder = Path(chosen).absolute() if chosen else platformdirs.user_cache_path("smokehouse")
    if chosen and not (folder / _OURS).exists():
        folder /= "smokehouse-cache"
        if any(folder.glob("*")) and not (folder / _OURS).exists():
            fix = "move it away, or let SMOKEHOUSE_CACHE name another folder."
            raise BadInput("Smokehouse did not make this folder.", fix, folder)
    if not (folder / _OURS).exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _OURS).touch()
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder on the cache's disk, so that wheels can be hard-linked into it."""
    parent = cache_folder() / "tmp"
    parent.mkdir(parents=True, exist_ok=True)
    # After an interruption, a thread may still be writing in it.
    temporary = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
    with temporary as folder, FileLock(Path(folder, IN_USE)):
        yield Path(folder)


_drafts: set[Path] = set()


@atexit.register
def _remove_drafts() -> None:
    """Those of threads that an interrupted command did not wait for."""
    for draft in list(_drafts):
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(6)}.part")
    _drafts.add(draft)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
        _drafts.discard(draft)


def write_bytes(path: Path, data: bytes) -> None:
    """A link is followed, and a device, a pipe or one of our own streams is written to."""
    is_stream = path.absolute().match("/dev/std*") or path.parent.resolve().match("/proc/*/fd")
    if is_stream or (path.exists() and not path.is_file()):
        with path.open("ab") as stream:
            stream.write(data)
        return
    with replacing(Path(os.path.realpath(path))) as draft:
        draft.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def link_or_copy(source: Path, destination: Path) -> None:
    with replacing(destination) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, draft)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def checksum_of(*inputs: object) -> str:
    """A cache key. The inputs must be values whose `repr` tells all of them."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def own_table(name: str) -> dict[str, Any]:
    return tomllib.loads((PACKAGE / name).read_text(encoding="utf-8"))


@functools.cache
def code_version(*patterns: str) -> str:
    """For cache keys: a checksum of those of our own files that shape an entry."""
    paths = sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from iter(lambda: stream.read(CHUNK), b"")
