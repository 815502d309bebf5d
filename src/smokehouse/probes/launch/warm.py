"""The supervisor's side of parent.py."""

from __future__ import annotations

import json
import select
import subprocess
import sys
from pathlib import Path
from typing import IO, cast

from ..watch import end_session
from . import parent


class WarmParent:
    def __init__(self, modules: list[str], environment: dict[str, str], log: Path) -> None:
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", parent.__name__, *modules],
                env=environment,
                bufsize=0,  # so that `select` knows of every line
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)

    def answer(self, timeout: float | None) -> str:
        """Empty if the parent has gone."""
        if not select.select([self._answers], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired("the warm parent", timeout or 0)
        return self._answers.readline().decode().strip()

    def becomes_ready(self, seconds: float) -> bool:
        try:
            return self.answer(seconds) == parent.READY
        except subprocess.TimeoutExpired:
            return False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, folder: Path, variables: dict[str, str]) -> Forked:
        self._requests.write(json.dumps([str(folder), variables]).encode() + b"\n")
        return Forked(self, int(self.answer(None)))

    def close(self) -> None:
        end_session(self._process)


class Forked:
    """As much of a Popen as the supervisor uses."""

    def __init__(self, warm: WarmParent, pid: int) -> None:
        self._warm, self.pid = warm, pid
        self._status: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            self._status = int(self._warm.answer(timeout) or -9)  # Only a kill ends the parent.
        return self._status
