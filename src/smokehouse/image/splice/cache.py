"""Layers and system stages, kept by all that shaped them.

An entry is a folder that appears whole, by one rename, or not at all. Its files are handed out as
hard links, so the entry records their sizes and times, and one that was written to is made again.
"""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from smokehouse.files import cache_folder, checksum_of, code_version, scratch_folder
from smokehouse.verbose import cache_hit

_STAMP = "stamp.json"


_SHAPING_CODE = (
    "image/splice/*.py",
    "image/scripts/bytecode.py",
    "oci/layer.py",
    "oci/buildkit.py",
)


def entry_for(*inputs: object) -> Path:
    return cache_folder() / "layers" / checksum_of(code_version(*_SHAPING_CODE), inputs)[:32]


def _stamp(entry: Path) -> bytes:
    files = sorted(path for path in entry.rglob("*") if path.is_file() and path.name != _STAMP)
    rows = [(str(f.relative_to(entry)), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    return json.dumps(rows).encode()


def is_cached(entry: Path) -> bool:
    with suppress(FileNotFoundError):
        return (entry / _STAMP).read_bytes() == _stamp(entry)
    return False


def ensure(entry: Path, make: Callable[[Path], object], anew: bool) -> None:
    """A second build that wants the same entry waits for the first, and takes its work."""
    with FileLock(entry.with_suffix(".lock")):
        if anew or not is_cached(entry):
            with scratch_folder() as work:
                draft = work / "entry"
                draft.mkdir()
                make(draft)
                (draft / _STAMP).write_bytes(_stamp(draft))
                with suppress(FileNotFoundError):
                    shutil.move(entry, work / "outdated")
                draft.rename(entry)
        else:
            cache_hit(f"the layer {entry.name}")
        os.utime(entry)  # `cache prune` goes by the last use
