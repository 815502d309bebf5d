"""One probe's process: started, watched, and turned into an observation however it ends."""

from __future__ import annotations

import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from smokehouse.portable import inventory, machine
from smokehouse.run.protocol import LONGEST, Account, Ending, Known, Machine, Observation, Probe

from .events import with_events
from .watch import Hung, Process, TooLong, wait_for

_FULL_DISK = 2**24  # free bytes. A writer that fails removes its file, and so leaves some.
Starter = Callable[[Path], Process]  # It starts the probe whose folder it is given.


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


def run_probe(probe: Probe, known: Known, start: Starter, folder: Path) -> Observation:
    (folder / "job").write_bytes(pickle.dumps((probe, known)))
    (folder / "doing").write_text("starting", encoding="utf-8")
    for name in ("stack", "answer"):
        (folder / name).touch()
    started, kills = time.monotonic(), _oom_kills()
    ending, account = _ending(start(folder), probe, folder)
    log, stack = _tail(folder / "log", probe.log_bytes), _tail(folder / "stack")
    seen = Observation(
        probe.name,
        ending,
        account,
        # A probe that never asked which GPU it is on has answered for all of them.
        targets=(known.target,) if (folder / "asked").exists() else (),
        activity=_tail(folder / "doing"),
        stack=stack,
        machine=Machine() if ending == "finished" else _machine(known, folder, kills),
        seconds=round(time.monotonic() - started, 2),
        log=f"{log}\nThe probe's stack at its deadline:\n{stack}" if stack else log,
    )
    return with_events(seen, folder / "events")
