"""Shows the checks of a run as they go on and end, and says where an interrupted one stood."""

import secrets
import shutil

from smokehouse.credentials import redact
from smokehouse.files import cache_folder
from smokehouse.progress import SYMBOLS, Progress
from smokehouse.run.protocol import Observation, Stage


class Watch:
    """Each target runs one check at a time, in a thread of its own."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._folder = cache_folder() / "runs" / secrets.token_hex(16)
        self._running: dict[str, Stage] = {}  # by target
        self._is_over = False

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_over = True  # Threads that are being ended have nothing more to say.
        stopped = list(self._running.values()) if kind is KeyboardInterrupt else []
        for stage in stopped:
            text = f"{stage.target} {stage.name} was stopped while {stage.words}."
            self._progress.note(f"{text} Its log is {self._folder / stage.target}.log")
        if not stopped:
            shutil.rmtree(self._folder, ignore_errors=True)

    def goes_on(self, stage: Stage) -> None:
        if self._is_over:
            return
        stage = stage._replace(words=redact(stage.words))
        before, self._running[stage.target] = self._running.get(stage.target), stage
        self._folder.mkdir(parents=True, exist_ok=True)
        log = self._folder / f"{stage.target}.log"
        with log.open("a" if before else "w", encoding="utf-8", errors="replace") as file:
            file.write(redact(stage.log))
        if not before or (before.name, before.words) != (stage.name, stage.words):
            self._progress.stage(stage.target, f"{stage.name}, {stage.words}")

    def has_ended(self, seen: Observation, outcome: str) -> None:
        if self._is_over:
            return
        for target in seen.targets:
            self._running.pop(target, None)
            self._progress.stage(target, None)
        subject = f"{', '.join(seen.targets)}: {seen.name}"
        self._progress.note(f"  {SYMBOLS[outcome]} {subject}, {seen.seconds or 0:.0f} s")
