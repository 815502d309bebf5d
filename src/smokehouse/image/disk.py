"""Refuse at once a build that would fill the disk minutes in."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from smokehouse.errors import Unavailable
from smokehouse.files import cache_folder
from smokehouse.lock.lockfile import Lock
from smokehouse.progress import human_size
from smokehouse.wheels.store import missing_bytes
from smokehouse.wheels.wheel import Wheel

# In multiples of the wheels' size, from the shipped stacks, with a little to spare.
LAYOUT = 1.2
INSTALLED = 2.5
BUILD_CACHE = 1 + INSTALLED + 2 * LAYOUT  # the wheels, the steps, and the layers before and after
SYSTEM_BYTES = 1_500_000_000


def _bytes_of(wheels: Sequence[Wheel]) -> int:
    return sum(wheel.size for wheel in wheels)


def check_disk_for_dockerfile(lock: Lock, engine_folder: Path | None, loading: bool) -> None:
    factor = BUILD_CACHE + (INSTALLED if loading else 0)
    _check(lock, lock.wheels, engine_folder, factor * _bytes_of(lock.wheels))


def check_disk_for_splice(
    lock: Lock, uncached: Sequence[Wheel], engine_folder: Path | None, to_load: Sequence[Wheel]
) -> None:
    _check(lock, uncached, engine_folder, (LAYOUT + INSTALLED) * _bytes_of(to_load))


def check_disk_for_pull(lock: Lock, engine_folder: Path | None) -> None:
    check_disk_for_splice(lock, (), engine_folder, lock.wheels)


def check_disk_for_environment(wheels: Sequence[Wheel]) -> None:
    """A wheel that is in the store has most likely been unpacked for another environment."""
    _require("the stack", [(cache_folder(), (1 + INSTALLED) * missing_bytes(wheels))])


def _check(
    lock: Lock, wheels: Sequence[Wheel], engine_folder: Path | None, in_engine: float
) -> None:
    needs = [(cache_folder(), missing_bytes(wheels) + LAYOUT * _bytes_of(wheels))]
    if engine_folder:
        needs.append((engine_folder, SYSTEM_BYTES + in_engine))
    _require(lock.stack, needs)


def _require(subject: str, needs: list[tuple[Path, float]]) -> None:
    for folder, _ in needs:
        needed = sum(size for other, size in needs if other.stat().st_dev == folder.stat().st_dev)
        if (free := shutil.disk_usage(folder).free) < needed:
            raise Unavailable(
                f"{subject} needs about {human_size(needed)} on the disk of {folder}, "
                f"and {human_size(free)} is free.",
                "free some (`smokehouse cache --prune`, `docker builder prune`), or move "
                "SMOKEHOUSE_CACHE to another disk. --no-disk-check lets a build try anyway.",
            )
