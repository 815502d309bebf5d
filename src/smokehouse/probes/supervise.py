"""One probe's process: started, watched, and turned into a result however it ends."""

from __future__ import annotations

import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import machine
from .outcome import DOING, death
from .watch import LONGEST, Hung, Process, TooLong, wait_for

LOG_BYTES = 16_000
_FRAMES_SHOWN = 4

Starter = Callable[[Path], Process]  # It starts the probe whose folder it is given.


def fresh_process(environment: dict[str, str]) -> Starter:
    def start(folder: Path) -> Process:
        with (folder / "log").open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.child", folder],
                env={**environment, DOING: str(folder / "doing")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    return start


def _innermost(stack: str) -> str:
    """faulthandler lists the main thread last."""
    main = re.split(r"(?m)^(?:Current t|T)hread 0x.*\n", stack)[-1]
    frames = re.findall(r'File "(?:.*/site-packages/)?(.*)", line (\d+) in (.*)', main)
    return "".join(f"\n  {f}:{line} in {name}" for f, line, name in frames[:_FRAMES_SHOWN])


def lacking_for(target: str) -> str | None:
    """What this machine's CPU lacks that a CPU target's hosts have."""
    has = machine.cpu_target()
    if target == "cpu-avx512" and has != target:
        return "AVX-512"
    return "AVX2" if target == "cpu-avx2" and not has else None


def unanswered(status: int, activity: str, target: str) -> dict[str, str]:
    if status == -signal.SIGKILL:
        detail = f"killed from outside while {activity}, most likely for lack of memory."
        return {"outcome": "not-run", "detail": detail}
    fix = "pin another build of the package that was being loaded."
    if status == -signal.SIGILL:
        if lacking := lacking_for(target):
            return {"outcome": "not-run", "detail": f"{activity} needs a CPU with {lacking}."}
        fix = "use a build for this machine's CPU; this one has instructions that it lacks."
    detail = f"{death(status)}{'' if status < 0 else ' and no result'} while {activity}."
    return {"outcome": "fail", "detail": detail, "fix": fix}


def _tail(path: Path, size: int = LOG_BYTES) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace")


def _outcome(
    process: Process, deadline: float, folder: Path, job: dict[str, Any]
) -> dict[str, Any]:
    longest = job.get("longest") or LONGEST * deadline
    activity = folder / "doing"
    try:
        status = wait_for(process, deadline, activity, longest)
    except TooLong:
        detail = f"it was still {_tail(activity)} after {longest:g} s. Raise --deadline."
        return {"outcome": "not-run", "detail": detail}
    except Hung:
        detail = (
            f"hung while {_tail(activity)}, and was killed after {deadline:g} s of no progress."
        )
        return {
            "outcome": "fail",
            "detail": detail + _innermost(_tail(folder / "stack")),
            "fix": "read its whole stack in the log. On a slow machine, raise --deadline.",
        }
    if status == 0 and (folder / "answer").exists():
        return dict(json.loads((folder / "answer").read_bytes()))
    return unanswered(status, _tail(activity), job["expect"]["target"])


def run_probe(job: dict[str, Any], deadline: float, start: Starter, folder: Path) -> dict[str, Any]:
    (folder / "job").write_text(json.dumps(job), encoding="utf-8")
    (folder / "doing").write_text("starting", encoding="utf-8")
    (folder / "stack").touch()
    started = time.monotonic()
    result = _outcome(start(folder), deadline, folder, job)
    log = _tail(folder / "log", job.get("log_bytes", LOG_BYTES))
    if frames := _tail(folder / "stack"):
        log += f"\nThe probe's stack at its deadline:\n{frames}"
    if "per_target" not in result:  # A death says nothing of other targets, if one was looked at.
        result["per_target"] = (folder / "asked").exists() or result["outcome"] == "not-run"
    return {**result, "log": log, "seconds": round(time.monotonic() - started, 2)}
