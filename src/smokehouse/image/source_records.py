"""Which wheel a source entry gave on this machine. Finding it takes no engine."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from smokehouse.files import cache_folder, checksum_of, sha256_of
from smokehouse.image.context import source_texts
from smokehouse.image.dockerfile import render_stage
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.results.builds import builds_of
from smokehouse.verbose import cache_hit
from smokehouse.wheels.store import stored_path
from smokehouse.wheels.wheel import Source, Wheel


def records_of(stack: Stack, lock: Lock, source: Source) -> Path:
    """One folder for a recipe, with a record for each system that it was built on."""
    texts = sorted(source_texts(stack, source).items())
    stage = render_stage("source", lock, source=source)
    return cache_folder() / "built" / checksum_of(stage, texts, lock.conda_part("python"))[:32]


def recorded(record: Path) -> Wheel | None:
    with suppress(FileNotFoundError, ValidationError):
        wheel = Wheel.model_validate_json(record.read_bytes())
        if sha256_of(stored_path(wheel)) == wheel.sha256:
            for used in (record, stored_path(wheel).parent):
                os.utime(used)  # `cache prune` goes by the last use
            cache_hit(f"{wheel.file}, built from source")
            return wheel
    return None


def wheel_in(stack: Stack, digest: str | None) -> Wheel | None:
    """The wheel that was built into this image, if it is in this machine's store."""
    wheels = (build.built for build in builds_of(stack) if build.digest == digest)
    return next((wheel for wheel in wheels if wheel and stored_path(wheel).is_file()), None)


def last_built(stack: Stack, lock: Lock) -> Wheel | None:
    """What this lock's source last gave on this machine, on whichever base."""
    records = records_of(stack, lock, lock.source).glob("*.json") if lock.source else ()
    newest_first = sorted(records, key=lambda path: -path.stat().st_mtime)
    return next(filter(None, map(recorded, newest_first)), None)
