"""Shows the checks of a run as they go on and end, and says where an interrupted one stood."""

import secrets
import shutil
from pathlib import Path

from smokehouse.credentials import redact
from smokehouse.files import cache_folder, checksum_of
from smokehouse.progress import SYMBOLS, Progress
from smokehouse.run.protocol import SEQUEL, Observation, Stage


class Watch:
    """Each target reports from a thread of its own, and may run two checks at a time."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._folder = cache_folder() / "runs" / secrets.token_hex(16)
        self._running: dict[tuple[str, str], Stage] = {}  # by target and check
        self._is_over = False

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_over = True  # Threads that are being ended have nothing more to say.
        stopped = dict(self._running) if kind is KeyboardInterrupt else {}
        for key, stage in stopped.items():
            text = f"{stage.target} {stage.name} was stopped while {stage.words}."
            self._progress.note(f"{text} Its log is {self._log_of(key)}")
        if not stopped:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _log_of(self, key: tuple[str, str]) -> Path:
        """A check's name comes from where the stack's code runs, so it is no part of a path."""
        return self._folder / f"{key[0]}-{checksum_of(key)[:8]}.log"

    def _clear(self, stage: Stage) -> None:
        self._progress.stage(f"{stage.target}: {stage.name}", None)

    def goes_on(self, stage: Stage) -> None:
        if self._is_over:
            return
        stage = stage._replace(words=redact(stage.words))
        key = (stage.target, stage.name.removesuffix(SEQUEL))
        before, self._running[key] = self._running.get(key), stage
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._log_of(key).open("a", encoding="utf-8", errors="replace") as file:
            file.write(redact(stage.log))
        if before and before.name != stage.name:
            self._clear(before)
        if not before or (before.name, before.words) != (stage.name, stage.words):
            self._progress.stage(f"{stage.target}: {stage.name}", stage.words)

    def has_ended(self, seen: Observation, outcome: str) -> None:
        if self._is_over:
            return
        for target in seen.targets:
            if last := self._running.pop((target, seen.name), None):
                self._clear(last)
        subject = f"{', '.join(seen.targets)}: {seen.name}"
        self._progress.note(f"  {SYMBOLS[outcome]} {subject}, {seen.seconds or 0:.0f} s")
