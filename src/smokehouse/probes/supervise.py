"""One probe's process: started, watched, and turned into a result however it ends."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import machine
from .outcome import DOING, death

LOG_BYTES = 16_000
_FRAMES_SHOWN = 4


def wait_for(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    """The exit status, or None past the deadline. Either way, nothing of the probe is left."""
    try:
        return process.wait(deadline)
    except subprocess.TimeoutExpired:
        # On the first the probe writes its Python stack; on the second its children do.
        for send, number in ((os.kill, signal.SIGUSR1), (os.killpg, signal.SIGABRT)):
            with contextlib.suppress(ProcessLookupError):
                send(process.pid, number)
            time.sleep(0.3)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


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


def run_probe(
    job: dict[str, Any], deadline: float, environment: dict[str, str], scratch: Path
) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    names = ("job", "answer", "doing", "log", "stack")
    request, answer, activity, log, stack = (folder / name for name in names)
    request.write_text(json.dumps(job), encoding="utf-8")
    activity.write_text("starting", encoding="utf-8")
    stack.touch()
    started = time.monotonic()
    with log.open("wb+") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.child", folder],
            env={**environment, DOING: str(activity)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status = wait_for(process, deadline)
        output.seek(max(0, log.stat().st_size - LOG_BYTES))
        text = output.read().decode(errors="replace")
    doing = activity.read_text(encoding="utf-8")
    if status == 0 and answer.exists():
        result = json.loads(answer.read_text(encoding="utf-8"))
    elif status is None:
        frames = stack.read_text(encoding="utf-8", errors="replace")[-LOG_BYTES:]
        text += f"\nThe probe's stack at its deadline:\n{frames}"
        detail = f"hung while {doing}, and was killed after {deadline:g} s."
        result = {
            "outcome": "fail",
            "detail": detail + _innermost(frames),
            "fix": "read its whole stack in the log. On a slow machine, raise --deadline.",
        }
    else:
        result = unanswered(status, doing, job["expect"]["target"])
    if "per_target" not in result:  # A death says nothing of other targets, if one was looked at.
        result["per_target"] = (folder / "asked").exists() or result["outcome"] == "not-run"
    return {**result, "log": text, "seconds": round(time.monotonic() - started, 2)}
