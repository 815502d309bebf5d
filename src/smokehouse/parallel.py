"""Work on threads and in child processes, none of which an interrupted command waits for."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]

_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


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
