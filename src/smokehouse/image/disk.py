"""Refuse at once a build that would fill the disk ten minutes in."""

import shutil
from pathlib import Path

from smokehouse.errors import Unavailable
from smokehouse.files import cache_folder
from smokehouse.lock.lockfile import Lock
from smokehouse.progress import human_size
from smokehouse.wheels.store import missing_bytes

# In multiples of the wheels' size, from the shipped stacks, with a little to spare.
LAYOUT = 1.2
INSTALLED = 2.5
BUILD_CACHE = 1 + INSTALLED + 2 * LAYOUT  # the wheels, the steps, and the layers before and after
SYSTEM_BYTES = 1_500_000_000


def _wheel_bytes(lock: Lock) -> int:
    return sum(wheel.size for wheel in lock.wheels)


def check_disk_for_build(lock: Lock, engine_folder: Path | None, loading: bool) -> None:
    needs = [(cache_folder(), missing_bytes(lock.wheels) + LAYOUT * _wheel_bytes(lock))]
    if engine_folder:
        factor = BUILD_CACHE + (INSTALLED if loading else 0)
        needs.append((engine_folder, SYSTEM_BYTES + factor * _wheel_bytes(lock)))
    _check(lock, needs)


def check_disk_for_venv(lock: Lock) -> None:
    _check(lock, [(cache_folder(), missing_bytes(lock.wheels) + INSTALLED * _wheel_bytes(lock))])


def _check(lock: Lock, needs: list[tuple[Path, float]]) -> None:
    cache_folder().mkdir(parents=True, exist_ok=True)
    for folder, _ in needs:
        needed = sum(size for other, size in needs if other.stat().st_dev == folder.stat().st_dev)
        if (free := shutil.disk_usage(folder).free) < needed:
            raise Unavailable(
                f"{lock.stack} needs about {human_size(needed)} on the disk of {folder}, "
                f"and {human_size(free)} is free.",
                "free some (`docker builder prune`, `docker image prune -a`), move "
                "SMOKEHOUSE_CACHE to another disk, or try anyway with --no-disk-check.",
            )
