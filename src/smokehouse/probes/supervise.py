"""One probe's process: started, watched, and turned into an observation however it ends.

A deadline is the time that may pass with no new step, no compiler at work, and no launch in a
warm-up. Time on the CPU is no sign of progress in itself, since a hang may spin. The compiler may
be that of another probe, since one waits for a module that the other is building.
"""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from smokehouse.portable import inventory, machine
from smokehouse.portable.paths import in_wheel
from smokehouse.probes.stages import reporting
from smokehouse.run.protocol import (
    LONGEST,
    Account,
    Ending,
    Frame,
    Known,
    Machine,
    Observation,
    Probe,
    Raised,
)
from smokehouse.virtual_gpu.log import launches_in_warm_up

_COMPILERS = ("cc1", "cicc", "cudafe", "ptxas", "nvlink", "nvrtc", "tileiras")
_LOOK_EVERY = 0.5
_FULL_DISK = 2**24  # free bytes. A writer that fails removes its file, and so leaves some.
_MOST_ERRORS = 5
_LONGEST_STATEMENT = 12  # lines
_BRIEF = 1 / 6  # of a deadline
_leaders: set[int] = set()  # of the sessions of all running probes
stopping = threading.Event()  # A signal reaches the main thread alone, which tells the others so.


class Hung(Exception):
    pass


class TooLong(Exception):
    pass


class Process(Protocol):
    pid: int

    def wait(self, timeout: float | None = None) -> int: ...


Starter = Callable[[Path], Process]  # It starts the probe whose folder it is given.


class Member(NamedTuple):
    pid: int
    program: str
    ticks: int  # its time on the CPU


def _session_of(*leaders: int) -> Iterator[Member]:
    """ninja gives each compiler a process group of its own, so only the session has them all."""
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            before, _, after = (path / "stat").read_text(errors="replace").rpartition(")")
            fields = after.split()
            if fields and int(fields[3]) in leaders:
                ticks = int(fields[11]) + int(fields[12])
                yield Member(int(path.name), before.partition("(")[2], ticks)


def _folders_of(leader: int) -> Iterator[Path]:
    """Those that a session's processes work in."""
    for member in _session_of(leader):
        with contextlib.suppress(OSError):
            yield Path(f"/proc/{member.pid}/cwd").readlink()


def _deadline_now(deadline: float, activity: Path) -> float:
    is_brief = (marker := activity.with_name("brief")).exists() and marker.read_bytes()
    return deadline * _BRIEF if is_brief else deadline


def _wait_while_it_progresses(
    process: Process, deadline: float, activity: Path, longest: float
) -> int:
    started = progressed = time.monotonic()
    before: tuple[bytes, set[Member]] = (b"", set())
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_LOOK_EVERY)
        if stopping.is_set():
            sys.exit()
        members = _session_of(process.pid, *_leaders)
        compilers = {each for each in members if each.program.startswith(_COMPILERS)}
        step = activity.read_bytes() + launches_in_warm_up(activity.with_name("card"))
        now = time.monotonic()
        if step != before[0] or compilers - before[1]:
            progressed = now
        before = (step, compilers)
        if now - progressed >= _deadline_now(deadline, activity):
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
    _leaders.discard(process.pid)
    for member in _session_of(process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(member.pid, signal.SIGKILL)
    process.wait()


def fresh_process(environment: dict[str, str]) -> Starter:
    def start(folder: Path) -> Process:
        with (folder / "log").open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.child", folder],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    return start


def _tail(path: Path, size: int = 16_000) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace")


def _oom_kills() -> int:
    """The kernel's count since it started. A compiler's death is seen in no other way."""
    path = Path("/proc/vmstat")
    found = path.exists() and re.search(r"oom_kill (\d+)", path.read_text())
    return int(found[1]) if found else 0


def _machine(known: Known, folder: Path, kills_before: int) -> Machine:
    written = (place for place in (folder, Path.home()) if place.is_dir())
    writable = (place for place in written if not os.statvfs(place).f_flag & os.ST_RDONLY)
    return Machine(
        is_disk_full=any(shutil.disk_usage(place).free < _FULL_DISK for place in writable),
        oom_kills=_oom_kills() - kills_before,
        cpu_target=None if known.capability else machine.cpu_target(),
        lacks=tuple(sorted({"gcc", "g++", "Python.h", "nvcc"} - inventory.compilers().keys())),
    )


def _ending(process: Process, probe: Probe, folder: Path) -> tuple[Ending, Account]:
    longest = probe.longest or LONGEST * probe.deadline
    try:
        status = wait_for(process, probe.deadline, folder / "doing", longest)
    except TooLong:
        return "too-long", Account()
    except Hung:
        return "hung", Account()
    if status == 0 and (answer := (folder / "answer").read_bytes()):
        ending, account = pickle.loads(answer)
        return ending, account
    return "died", Account(exit_status=status)


class Running(NamedTuple):
    probe: Probe
    known: Known
    folder: Path
    process: Process
    started: float
    oom_kills: int  # before it


def start_probe(probe: Probe, known: Known, start: Starter, folder: Path) -> Running:
    (folder / "job").write_bytes(pickle.dumps((probe, known)))
    (folder / "doing").write_text("starting", encoding="utf-8")
    for name in ("stack", "answer", "log"):
        (folder / name).touch()
    started, kills = time.monotonic(), _oom_kills()
    if stopping.is_set():
        sys.exit()
    process = start(folder)
    _leaders.add(process.pid)
    return Running(probe, known, folder, process, started, kills)


def end_if_running(running: Running) -> None:
    if running.process.pid in _leaders:
        end_session(running.process)


def observation_of(running: Running) -> Observation:
    """Its deadline counts from now."""
    probe, known, folder, process, started, kills = running
    with reporting(probe, known, folder, lambda: _folders_of(process.pid)):
        ending, account = _ending(process, probe, folder)
    log, stack = _tail(folder / "log", probe.log_bytes), _tail(folder / "stack")
    seen = Observation(
        probe.name,
        ending,
        account,
        # A probe that never asked which GPU it is on has answered for all of them.
        targets=(known.target,) if (folder / "asked").exists() else (),
        activity=_tail(folder / "doing"),
        stack=stack,
        deadline=_deadline_now(probe.deadline, folder / "doing"),
        has_own_weights=(folder / "has_own_weights").exists(),
        counts=(folder / "counts").exists(),
        machine=Machine() if ending == "finished" else _machine(known, folder, kills),
        seconds=round(time.monotonic() - started, 2),
        log=f"{log}\nThe probe's stack at its deadline:\n{stack}" if stack else log,
    )
    return with_events(seen, folder / "events")


def _statement_at(path: str, line: int) -> str:
    """From that line on, until its brackets are closed."""
    lines: list[str] = []
    for number in range(line, line + _LONGEST_STATEMENT):
        lines.append(linecache.getline(path, number).strip())
        text = " ".join(lines)
        if text.count("(") <= text.count(")"):
            break
    return text.strip()


def _raised(event: dict[str, Any]) -> Raised:
    frames, code = [], ""
    for path, line, function in event["frames"]:
        is_installed = in_wheel(path) != path
        frames.append(Frame(in_wheel(path), line or 0, function, is_installed))
        if is_installed:
            code = _statement_at(path, line or 0)
    return Raised(
        event["kind"],
        in_wheel(event["text"]),
        tuple(frames),
        code,
        event["module"],
        tuple(event["kinds"]),
        tuple(event["errnos"]),
    )


def _distinct(events: list[dict[str, Any]]) -> tuple[Raised, ...]:
    by_words = {(event["kind"], event["text"]): event for event in events}
    return tuple(map(_raised, list(by_words.values())[:_MOST_ERRORS]))


def _causes(errors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A process's error is the one that ended it, or else the last that it logged.

    The process that failed first comes first, since the others mostly report its end.
    """
    by_process: dict[int, dict[str, Any]] = {}
    for error in errors:
        if by_process.get(error["pid"], {}).get("event") != "fatal":
            by_process[error["pid"]] = error
    first_seen = [(error["kind"], error["text"]) for error in errors]
    return sorted(by_process.values(), key=lambda e: first_seen.index((e["kind"], e["text"])))


def with_events(seen: Observation, path: Path) -> Observation:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    errors: list[dict[str, Any]] = []
    of_plugins, deaths, kills = [], set(), set()
    for event in map(json.loads, lines):
        if event["event"] == "plugin":
            of_plugins.append(event)
        elif event["event"] == "outlived":
            errors.clear()
        elif event["event"] == "death":
            deaths.add((event["child"], event["signal"]))
        elif event["event"] == "kill":
            kills.add((event["child"], event["signal"]))
        else:
            errors.append(event)
    plugin_errors = _distinct(of_plugins)
    swallowed = {(error["kind"], error["text"]) for error in of_plugins}
    errors = [e for e in errors if e["event"] == "fatal" or (e["kind"], e["text"]) not in swallowed]
    return replace(
        seen,
        errors=_distinct(_causes(errors)),
        plugin_errors=plugin_errors,
        signals=tuple(sorted({signal for _, signal in deaths - kills})),
    )
