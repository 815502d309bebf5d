"""What the cache holds, and pruning it. Only entries that Smokehouse made are ever deleted."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from smokehouse.errors import Unavailable
from smokehouse.files import IN_USE, cache_folder, scratch_folder

_HEX = "[0-9a-f]"
# Each part's entries, whose time is that of their last use.
_PARTS = {
    "wheels": (_HEX * 64, "verified downloads, and wheels built from source"),
    "layers": (_HEX * 32, "spliced layers and system stages"),
    "built": (f"{_HEX * 32}/*.json", "which wheel each source build gave"),
    "facts": (f"{_HEX * 12}/*.*", "what the audit read"),
    "reports": (f"{_HEX * 32}.pickle", "what the audit concluded"),
    "models": (_HEX * 64, "the checksums and headers of your own models"),
    "compiled": (f"{_HEX * 32}*", "what run-time compilers made on a virtual card"),
    "environments": (_HEX * 32, "the stacks that `check` has installed"),
    "unpacked": ("*-v[0-9]*", "the files that those environments share"),
    "runs": (_HEX * 32, "the answers and logs of `check`'s runs, and of interrupted ones"),
    "uv": ("*-v[0-9]*", "the resolver's own cache"),
    "conda": ("*", "conda-forge's lists of packages"),
    "tools": (_HEX * 64, "cosign and Grype"),
    "tmp": (f"tmp*/{IN_USE}", "the work of commands that run, or were killed"),
}


class Part(NamedTuple):
    name: str
    holds: str
    entries: int
    bytes: int


def _entries(part: str) -> list[Path]:
    found = (cache_folder() / part).glob(_PARTS[part][0])
    if (cache_folder() / part).is_symlink():  # It leads out of the folder that is ours.
        return []
    return [path.parent if part == "tmp" else path for path in found]


def _sizes(entry: Path) -> Iterator[tuple[int, int]]:
    for path in (entry, *entry.rglob("*")):
        with suppress(FileNotFoundError):  # A build may be at work.
            if not path.is_dir():
                yield (status := path.lstat()).st_ino, status.st_size


def usage() -> list[Part]:
    """A file with several hard links counts once."""
    parts, seen = [], set[int]()
    for name, (_, holds) in _PARTS.items():
        entries = _entries(name)
        sizes = {inode: size for e in entries for inode, size in _sizes(e) if inode not in seen}
        seen.update(sizes)
        parts.append(Part(name, holds, len(entries), sum(sizes.values())))
    return parts


def prune(days: float) -> None:
    doomed = _entries("tmp")
    for folder in doomed:
        try:
            with FileLock(folder / IN_USE, blocking=False):
                pass
        except Timeout:
            fix = "prune once it ends."
            raise Unavailable("another command is using the cache.", fix) from None
    oldest = time.time() - days * 86_400
    for part in _PARTS.keys() - {"tmp"}:
        doomed += [entry for entry in _entries(part) if entry.stat().st_mtime <= oldest]
    for wheel in _entries("wheels"):
        doomed += wheel.glob(".*.part")  # downloads cut short
    # Moved away first, so that a prune that is killed leaves no half of an entry.
    with scratch_folder() as trash:
        for number, entry in enumerate(doomed):
            with suppress(FileNotFoundError):
                shutil.move(entry, trash / str(number))
