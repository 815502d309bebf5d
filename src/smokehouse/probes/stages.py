"""Tells the host what a running probe is doing. Nothing here decides a verdict."""

from __future__ import annotations

import contextlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from smokehouse.probes.growing_log import GrowingLog
from smokehouse.run.protocol import STAGE, Known, Probe, Stage
from smokehouse.virtual_gpu.lazy.commands import folder_of
from smokehouse.virtual_gpu.log import short_module

_LOOK_EVERY = 2  # seconds, so that a shorter stage is seldom named
_printing = threading.Lock()


def tell_host(marker: str, record: object) -> None:
    """As one whole line, whichever thread has it."""
    with _printing:
        print(marker + json.dumps(record), flush=True)


def announce(probe: Probe, known: Known, words: str, log: str = "") -> None:
    if probe.stages is not None:
        tell_host(STAGE, Stage(known.target, probe.name, words, log))


class _Follower:
    def __init__(self, probe: Probe, folder: Path) -> None:
        self._probe, self._folder = probe, folder
        self._log, self._step = GrowingLog(folder / "log"), ""
        self.words = ""

    def look(self) -> str:
        """Gives the new lines. The probe's own word of a step is later than they are."""
        lines, latest = self._log.new_lines(), -1
        for pattern, words in (self._probe.stages or {}).items():
            for found in re.finditer(pattern, lines):
                if found.start() > latest:
                    latest, self.words = found.start(), words
        step = (self._folder / "doing").read_text(encoding="utf-8", errors="replace")
        if step and step != self._step:
            self.words = self._step = step
        return lines


def _is_compiled(unit: Path) -> bool:
    """An object may only stand in for a file that was put off. See virtual_gpu/lazy/units.py."""
    later = folder_of(unit)
    return (later / "reads" if (later / "put-off").exists() else unit).exists()


def _compiling(folders: Iterable[Path]) -> str | None:
    """FlashInfer's compilers work in a folder of the module's name."""
    for module in (folder for folder in folders if folder.parent.name == "cached_ops"):
        with contextlib.suppress(OSError):
            rules = (module / "build.ninja").read_text(encoding="utf-8", errors="replace")
            names = re.findall(r"(?m)^build \S*?([^/\s]+\.o):", rules)
            done = sum(_is_compiled(module / name) for name in names)
            return (
                f"compiling FlashInfer's {short_module(module.name)} ({done} of {len(names)} files)"
            )
    return None


@contextlib.contextmanager
def reporting(
    probe: Probe, known: Known, folder: Path, working_folders: Callable[[], Iterable[Path]]
) -> Iterator[None]:
    if probe.stages is None:
        yield
        return
    ended = threading.Event()

    def follow() -> None:
        follower, said = _Follower(probe, folder), ""
        while not ended.wait(_LOOK_EVERY):
            lines = follower.look()
            words = _compiling(working_folders()) or follower.words
            if lines or words != said:
                announce(probe, known, said := words, lines)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
