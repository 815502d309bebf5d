"""Wait for a probe, and tell work from a hang by progress.

A deadline is the time that may pass with no new step and no compiler at work. Time on the CPU is no
sign of progress in itself, since a hang may spin.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

_COMPILERS = ("cc1", "cicc", "cudafe", "ptxas", "nvlink", "tileiras")
_LOOK_EVERY = 0.5


class Hung(Exception):
    pass


class TooLong(Exception):
    pass


class Process(Protocol):
    pid: int

    def wait(self, timeout: float | None = None) -> int: ...


class Member(NamedTuple):
    pid: int
    program: str
    ticks: int  # its time on the CPU


def _session_of(leader: int) -> Iterator[Member]:
    """ninja gives each compiler a process group of its own, so only the session has them all."""
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            before, _, after = (path / "stat").read_text(errors="replace").rpartition(")")
            fields = after.split()
            if fields and int(fields[3]) == leader:
                ticks = int(fields[11]) + int(fields[12])
                yield Member(int(path.name), before.partition("(")[2], ticks)


def _wait_while_it_progresses(
    process: Process, deadline: float, activity: Path, longest: float
) -> int:
    started = progressed = time.monotonic()
    before: tuple[bytes, set[Member]] = (b"", set())
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_LOOK_EVERY)
        compilers = {m for m in _session_of(process.pid) if m.program.startswith(_COMPILERS)}
        step, now = activity.read_bytes(), time.monotonic()
        if step != before[0] or compilers - before[1]:
            progressed = now
        before = (step, compilers)
        if now - progressed >= deadline:
            raise Hung
        if now - started >= longest:
            raise TooLong


def wait_for(process: Process, deadline: float, activity: Path, longest: float) -> int:
    """The exit status of a session's leader. However it ends, nothing of the session is left."""
    try:
        return _wait_while_it_progresses(process, deadline, activity, longest)
    except Hung:
        # On the first the probe writes its Python stack; on the second its children do.
        for send, number in ((os.kill, signal.SIGUSR1), (os.killpg, signal.SIGABRT)):
            with contextlib.suppress(ProcessLookupError):
                send(process.pid, number)
            time.sleep(0.3)
        raise
    finally:
        end_session(process)


def end_session(process: Process) -> None:
    for member in _session_of(process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(member.pid, signal.SIGKILL)
    process.wait()
