"""The facts of a stack's wheels: from the cache, the store, or by range request."""

import functools
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from smokehouse.errors import Broken, SmokehouseError, Unavailable
from smokehouse.facts.extract import extract
from smokehouse.facts.model import Damaged, Facts
from smokehouse.facts.ranges import NoRanges, RemoteFile
from smokehouse.files import cache_folder, write_text
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog, local_path
from smokehouse.wheels.session import PARALLEL
from smokehouse.wheels.store import fetch, stored_path
from smokehouse.wheels.wheel import Wheel

_SMALL = 2**19  # fetched whole, which is one request and can be verified


@functools.cache
def _reader_version() -> str:
    """Any change to the code that reads wheels makes its cached facts stale."""
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _cache_path(wheel: Wheel) -> Path:
    return cache_folder() / "facts" / _reader_version() / f"{wheel.sha256}.json"


def _cached(wheel: Wheel) -> Facts | None:
    """Unverified facts give way once the wheel itself is here."""
    with suppress(FileNotFoundError, ValidationError):
        facts = Facts.model_validate_json(_cache_path(wheel).read_bytes())
        if facts.verified or not stored_path(wheel).exists():
            return facts
    return None


def gather(
    wheels: Sequence[Wheel], catalog: Catalog, progress: Progress
) -> dict[str, Facts | SmokehouseError]:
    """By package: its facts, or why it could not be read."""
    found: dict[str, Facts | SmokehouseError] = {w.name: f for w in wheels if (f := _cached(w))}
    unread = sorted((w for w in wheels if w.name not in found), key=lambda wheel: -wheel.size)
    if not unread:
        return found

    def attempt(wheel: Wheel) -> Facts | SmokehouseError:
        try:
            facts = _read(wheel, catalog)
        except Damaged as damage:
            fix = "get the wheel again; if it is still damaged, pin another build."
            return Unavailable(f"{wheel.file} is damaged: {damage}.", fix)
        except (Broken, Unavailable) as error:
            return error
        finally:
            advance(wheel.size)
        write_text(_cache_path(wheel), facts.model_dump_json(exclude_defaults=True))
        return facts

    title = f"Reading {len(unread)} wheels"
    with (
        progress.step(title, sum(w.size for w in unread)) as advance,
        ThreadPoolExecutor(PARALLEL) as pool,
    ):
        return found | dict(zip((w.name for w in unread), pool.map(attempt, unread), strict=True))


def _read(wheel: Wheel, catalog: Catalog) -> Facts:
    if wheel.size > _SMALL and not stored_path(wheel).exists():
        url = next(catalog.addresses(wheel), None)
        if url and not local_path(url):
            with suppress(NoRanges):
                remote = RemoteFile(catalog.session, url, wheel.size)
                return extract(wheel.name, remote, wheel.size, verified=False)
    with fetch(wheel, catalog).open("rb") as file:
        return extract(wheel.name, file, wheel.size, verified=True)
