"""Threads and child processes, none of which outlives a command that is stopped or killed."""

import ctypes
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from typing import IO, Any, TypeVar, cast

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]

_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_UNLESS_TOLD = 'read -r _ || exec "$@"'


def die_with_parent() -> None:
    """For a child to call. A parent that is killed outright cannot end it."""
    if _PRCTL:
        _PRCTL(_PR_SET_PDEATHSIG, signal.SIGKILL)


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """As `map`. The threads of this pool are daemons, where an executor's would be waited for."""
    with ThreadPool(workers) as pool:
        yield from pool.imap(work, items)


def for_each(
    items: Iterable[Item], work: Callable[[Item, Advance], object], workers: int, advance: Advance
) -> None:
    """All give up at the first failure, each where it next reports its progress."""
    stop = threading.Event()

    def advance_unless_stopped(count: int) -> None:
        if stop.is_set():
            raise InterruptedError
        advance(count)

    def start(item: Item) -> None:
        advance_unless_stopped(0)
        work(item, advance_unless_stopped)

    with ThreadPool(workers) as pool:
        try:
            list(pool.imap_unordered(start, items))
        except Exception:
            stop.set()
            pool.close()
            pool.join()  # The command may go on to other work, which must find nothing half done.
            raise
        finally:
            stop.set()


@contextmanager
def if_killed(*command: object) -> Iterator[int]:
    """Runs `command` if this process dies within the block.

    A child that is given the yielded descriptor delays the command until it too has ended.
    """
    with subprocess.Popen(
        ["sh", "-c", _UNLESS_TOLD, "watchdog", *map(str, command)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to our process group must spare it.
    ) as watchdog:
        pipe = cast(IO[bytes], watchdog.stdin)
        try:
            yield pipe.fileno()
        finally:
            with suppress(BrokenPipeError):
                pipe.write(b"\n")


def run_child(*command: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """With its output captured as text. It can ask nothing at the terminal."""
    options.setdefault("input", "")
    return subprocess.run(list(map(str, command)), capture_output=True, errors="replace", **options)
