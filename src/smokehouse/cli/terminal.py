"""Results on standard output; progress and errors on standard error."""

import json
import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from smokehouse.errors import Broken, SmokehouseError, Unavailable
from smokehouse.progress import SYMBOLS, Progress, human_size

_COLOURS = {"pass": "green", "fail": "red", "not-run": "yellow"}
MARKS = {outcome: (SYMBOLS[outcome], colour) for outcome, colour in _COLOURS.items()}
EXIT_CODES = {"pass": 0, "fail": Broken.exit_code, "not-run": Unavailable.exit_code}
_QUIET_SECONDS = 30  # the longest that a log goes without a sign of life
_COUNT = re.compile(r"\d+ of \d+")


def worst(exit_codes: Iterable[int]) -> int:
    """Bad input, then something broken, then something unknown."""
    seen = set(exit_codes)
    return next((code for code in (2, 1, 3) if code in seen), 0)


def _show_stage(display: Any, subject: str, line: str) -> None:
    task = next((each for each in display.tasks if each.fields.get("subject") == subject), None)
    if task and line:
        display.update(task.id, description=line)
    elif task:
        display.remove_task(task.id)
    elif line:
        display.add_task(line, total=None, subject=subject)


class Terminal(Progress):
    def __init__(self, as_json: bool) -> None:
        self.answer: dict[str, Any] = {"format": 1}
        self._as_json = as_json
        self._err = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
        self._display: Any = None  # of the innermost step
        self._stages: dict[str, str] = {}  # the line of each that runs in that step
        self._last_note = time.monotonic()
        self._out = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)

    @property
    def width(self) -> int:
        return self._out.width if self._out.is_terminal else 160

    def say(self, *parts: str | tuple[str, str]) -> None:
        """A line of the result. With --json, `answer` is printed in its place."""
        if not self._as_json:
            self._print(self._out, Text.assemble(*parts))

    def show(self, table: RenderableType) -> None:
        if not self._as_json:
            self._out.print(table, width=self.width, soft_wrap=False)

    def write(self, text: str) -> None:
        """A result that a program reads, as it is."""
        if not self._as_json:
            sys.stdout.write(text)

    def paragraph(self, text: str, indent: int, first: tuple[str, str] = ("", "")) -> None:
        """Wrapped for a terminal, and whole for a log, where people search."""
        lines = text.splitlines() or [""]
        if self._out.is_terminal:
            width = max(40, min(self._out.width, 110) - indent)
            wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
            lines = [piece for line in lines for piece in wrapper.wrap(line)]
        for number, line in enumerate(lines):
            label, style = first if number == 0 else ("", "")
            self.say((label.ljust(indent), style), line)

    def note(self, text: str) -> None:
        self._last_note = time.monotonic()
        self._print(self._err, Text(text))

    def stage(self, subject: str, words: str | None) -> None:
        """A live line on a terminal. A log gets a line for each change but that of a count."""
        line = f"  {subject}, {words}" if words else ""
        before = self._stages.pop(subject, "")
        if line:
            self._stages[subject] = line
        if self._err.is_terminal and self._display:
            _show_stage(self._display, subject, line)
        elif line and _COUNT.sub("", line) != _COUNT.sub("", before):
            self.note(line)

    def error(self, error: SmokehouseError) -> int:
        self.answer.setdefault("errors", []).append({"message": error.message, "fix": error.fix})
        self._print(self._err, Text.assemble(("error: ", "bold red"), str(error)))
        return error.exit_code

    def finish(self, exit_code: int) -> int:
        if self._as_json:
            print(json.dumps(self.answer, indent=2))
        sys.stdout.flush()
        return exit_code

    @staticmethod
    def _print(console: Console, text: Text) -> None:
        text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
        console.print(text)

    @contextmanager
    def step(self, title: str, total_bytes: int = 0) -> Iterator[Callable[[int], None]]:
        from rich import progress as bars  # slow to import, and a kept report has no steps

        started = time.monotonic()
        columns: list[Any] = [
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
        ]
        columns += [bars.BarColumn(), bars.DownloadColumn()] if total_bytes else []
        display = bars.Progress(
            *columns,
            bars.TimeElapsedColumn(),
            console=self._err,
            transient=True,
            redirect_stdout=False,
        )
        task = display.add_task(title, total=total_bytes or None)
        ended = threading.Event()

        def keep_log_alive() -> None:
            while not ended.wait(max(0, self._last_note + _QUIET_SECONDS - time.monotonic())):
                if time.monotonic() < self._last_note + _QUIET_SECONDS:
                    continue
                done = f", {display.tasks[0].percentage:.0f}%" if total_bytes else ""
                for line in list(self._stages.values()) or [f"  {title}{done}"]:
                    self.note(f"{line}, at {time.monotonic() - started:.0f} s")

        if self._err.is_terminal:
            display.start()
        else:
            self.note(f"{title}{f' ({human_size(total_bytes)})' if total_bytes else ''}...")
            threading.Thread(target=keep_log_alive, daemon=True).start()
        outer = self._display, self._stages
        self._display, self._stages = display, {}
        try:
            yield lambda count: display.advance(task, count)
        finally:
            self._display, self._stages = outer
            ended.set()
            if self._err.is_terminal:
                display.stop()
        if (seconds := time.monotonic() - started) >= 5:
            self.note(f"{title}: {seconds:.0f} s")
