"""The facts of a stack's wheels: from the cache, the store, or by range request."""

import io
import re
import signal
import sys
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Any, NamedTuple

import requests

from smokehouse.errors import Broken, SmokehouseError, Unavailable
from smokehouse.facts.extract import READER, extract
from smokehouse.facts.model import Damaged, Facts, Reading
from smokehouse.files import cache_folder, checksum_of, code_version, write_bytes
from smokehouse.parallel import Result, die_with_parent, in_threads
from smokehouse.progress import Progress
from smokehouse.verbose import cache_hit
from smokehouse.wheels.index import Catalog, local_path
from smokehouse.wheels.session import IndexSession, retries, unreachable
from smokehouse.wheels.store import fetch, stored_path
from smokehouse.wheels.wheel import Wheel

_FIRST_BLOCK, _LARGEST_BLOCK = 2**18, 2**23
_WORKERS = 4
_WORTH_PROCESSES = 10**8
_SMALL = 2**19  # fetched whole, which is one request and can be verified


Outcome = Facts | SmokehouseError  # a wheel's facts, or why it could not be read


class Wanted(NamedTuple):
    wheel: Wheel
    reading: Reading


class NoRanges(Exception):
    """The server does not honour range requests."""


class RemoteFile(io.RawIOBase):
    def __init__(self, session: IndexSession, url: str, size: int) -> None:
        self._session, self._url, self._size = session, url, size
        self._position = 0
        self._block_at, self._block = 0, b""
        self._fetch(max(0, size - _FIRST_BLOCK // 2), size)  # A zip's directory is at its end.

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else min(start + size, self._size)
        if end <= start:
            return b""
        block_end = self._block_at + len(self._block)
        have = b""
        if self._block_at <= start <= block_end:
            have = self._block[start - self._block_at : end - self._block_at]
        if missing := end - start - len(have):
            # Blocks grow while reading goes straight on, and start small again after a jump.
            goes_on = self._block_at <= start <= block_end + _FIRST_BLOCK // 4
            length = min(len(self._block) * 3 // 2, _LARGEST_BLOCK) if goes_on else 0
            self._fetch(end - missing, end - missing + max(missing, length, _FIRST_BLOCK))
            have += self._block[:missing]
        self._position = end
        return have

    def _fetch(self, start: int, end: int) -> None:
        end = min(end, self._size)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        trouble: Exception = requests.ConnectionError("the answer was cut short")
        for _ in range(retries() + 1):
            try:
                response = self._session.get(self._url, headers=headers, stream=True)
            except requests.RequestException as error:
                raise unreachable(f"read {self._url}", error) from None
            with response:
                answered = re.findall(r"\d+", response.headers.get("Content-Range", ""))
                if response.status_code != 206 or answered[:2] != [str(start), str(end - 1)]:
                    raise NoRanges
                try:
                    block = b"".join(response.iter_content(2**20))
                except requests.RequestException as error:
                    trouble = error
                    continue
            if len(block) == end - start:
                self._block_at, self._block = start, block
                return
        raise unreachable(f"read {self._url}", trouble)


def _cache_path(wheel: Wheel, reading: Reading) -> Path:
    reader = code_version(*READER)[:12]
    return cache_folder() / "facts" / reader / f"{wheel.sha256}-{checksum_of(reading)[:12]}.facts"


def _cached(wheel: Wheel, reading: Reading) -> Facts | None:
    """Unverified facts give way once the wheel itself is here."""
    with suppress(FileNotFoundError, Damaged):
        facts = Facts.from_bytes(_cache_path(wheel, reading).read_bytes())
        if facts.verified or not stored_path(wheel).exists():
            cache_hit(f"the facts of {wheel.file}")
            return facts
    return None


def gather(catalogs: Mapping[Wanted, Catalog], progress: Progress) -> dict[Wanted, Outcome]:
    """Each wheel comes with the catalog that has it."""
    found: dict[Wanted, Outcome] = {}
    unread = {}
    for wanted in sorted(catalogs, key=lambda each: -each.wheel.size):
        if facts := _cached(*wanted):
            found[wanted] = facts
        else:
            unread[wanted] = catalogs[wanted]
    if not unread:
        return found
    total = sum(wanted.wheel.size for wanted in unread)
    with (
        progress.step(f"Reading {len(unread)} wheels", total) as advance,
        closing(_read_all(unread, total)) as outcomes,
    ):
        for wanted, outcome in zip(unread, outcomes, strict=True):
            if isinstance(outcome, SmokehouseError):
                found[wanted] = outcome
            else:
                found[wanted] = Facts.from_bytes(outcome)
            advance(wanted.wheel.size)
    return found


def _read_all(catalogs: Mapping[Wanted, Catalog], total: int) -> Generator[bytes | SmokehouseError]:
    """Threads fight over the GIL between downloading and parsing, and take twice as long."""
    if total < _WORTH_PROCESSES or sys.platform != "linux":
        yield from in_threads(lambda each: _attempt(*each, catalogs[each]), catalogs, _WORKERS)
        return
    others = set(active_children())
    # Forked, since a spawned worker would run the script of whoever calls us again.
    with ProcessPoolExecutor(_WORKERS, get_context("fork"), _adopt, (catalogs,)) as processes:
        try:
            yield from processes.map(_attempt_in_worker, catalogs)
        except BrokenProcessPool:
            fix = "free some memory."
            raise Unavailable("a process that read wheels was killed.", fix) from None
        except BaseException:
            for worker in set(active_children()) - others:
                worker.kill()  # Leaving the pool would wait for their downloads.
            raise


_workers_catalogs: dict[Wanted, Catalog] = {}


def _adopt(catalogs: Mapping[Wanted, Catalog]) -> None:
    die_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # The parent reports an interruption.
    for catalog in catalogs.values():
        vars(catalog).pop("session", None)  # Its connections are the parent's.
    _workers_catalogs.update(catalogs)


def _attempt_in_worker(wanted: Wanted) -> bytes | SmokehouseError:
    return _attempt(*wanted, _workers_catalogs[wanted])


def _attempt(wheel: Wheel, reading: Reading, catalog: Catalog) -> bytes | SmokehouseError:
    """The facts as they are cached."""
    try:
        data = _read(wheel, reading, catalog).to_bytes()
    except Damaged as damage:
        fix = "get the wheel again; if it is still damaged, pin another build."
        return Unavailable(f"{wheel.file} is damaged: {damage}.", fix)
    except (Broken, Unavailable) as error:
        return error
    write_bytes(_cache_path(wheel, reading), data)
    return data


def _read(wheel: Wheel, reading: Reading, catalog: Catalog) -> Facts:
    def facts(file: Any, verified: bool) -> Facts:
        return extract(wheel.name, reading, file, wheel.size, verified)

    return read_with(facts, wheel, catalog)


def read_with(reader: Callable[[Any, bool], Result], wheel: Wheel, catalog: Catalog) -> Result:
    """`reader` gets the wheel as a file, and whether its hash was verified."""
    if wheel.size > _SMALL and not stored_path(wheel).exists():
        url = next(catalog.addresses(wheel), None)
        if url and not local_path(url):
            with suppress(NoRanges):
                return reader(RemoteFile(catalog.session, url, wheel.size), False)
    with fetch(wheel, catalog).open("rb") as file:
        return reader(file, True)
