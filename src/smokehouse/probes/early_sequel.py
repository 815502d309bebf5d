"""A sequel that starts beside its probe, on a guess of the page size that the probe will tell."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable
from pathlib import Path

from smokehouse.probes.growing_log import GrowingLog
from smokehouse.probes.supervise import Running, end_if_running
from smokehouse.run.protocol import USUAL_PAGE, PageHints

_LOOK_EVERY = 2  # seconds


def default_page(hints: PageHints, packages: Path) -> int:
    for file, pattern in hints.default.items():
        with contextlib.suppress(OSError):
            if found := re.search(pattern, (packages / file).read_text(encoding="utf-8")):
                return int(found[1])
    return USUAL_PAGE


class EarlySequel:
    """It starts again as soon as the probe's log names another size. A wrong guess costs time."""

    def __init__(
        self, start: Callable[[int], Running], hints: PageHints, packages: Path, log: Path
    ) -> None:
        self._start = start
        self._running = start(default_page(hints, packages))
        self._guessing_is_over = threading.Event()
        self._follower = threading.Thread(target=self._follow, args=(log, hints.logged))
        self._follower.start()

    def _follow(self, path: Path, pattern: str) -> None:
        log = GrowingLog(path)
        while not self._guessing_is_over.wait(_LOOK_EVERY):
            if named := re.findall(pattern, log.new_lines()):
                self._run_with(int(named[-1]))

    def _run_with(self, page_size: int) -> None:
        if page_size != self._running.known.page_size:
            end_if_running(self._running)
            self._running = self._start(page_size)

    def _stop_guessing(self) -> None:
        self._guessing_is_over.set()
        self._follower.join()

    def with_page(self, page_size: int) -> Running:
        self._stop_guessing()
        self._run_with(page_size)
        return self._running

    def close(self) -> None:
        self._stop_guessing()
        end_if_running(self._running)
