"""Run each probe of a plan in its own process, under its deadline. Print one line a result.

python -m smokehouse_probes PLAN SCRATCH
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import driver_stub
from .outcome import DOING, death

MARKER = "smokehouse-probe: "
LOG_BYTES = 16_000
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}


def probe_environment(scratch: Path, with_driver_stub: bool) -> dict[str, str]:
    environment = {**os.environ, **OFFLINE, "USER": "smokehouse"}
    environment.update(dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(scratch)))
    # Hides a real GPU, and keeps vLLM from swapping Triton for a placeholder when it finds none.
    environment["CUDA_VISIBLE_DEVICES"] = ""
    if with_driver_stub:
        stub = driver_stub.install(scratch / "driver")
        paths = [str(stub.parent), environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    return environment


def wait_for(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    """The exit status, or None past the deadline. Either way, nothing of the probe is left."""
    try:
        return process.wait(deadline)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGUSR1)  # faulthandler writes the Python stack to the log
        time.sleep(0.5)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def unanswered(status: int | None, deadline: float, activity: str) -> dict[str, str]:
    if status == -signal.SIGKILL:
        detail = f"killed from outside while {activity}, most likely for lack of memory."
        return {"outcome": "not-run", "detail": detail}
    if status is None:
        detail = f"hung while {activity}, and was killed after {deadline:g} s."
        fix = "read its Python stack in the log. On a slow machine, raise --deadline."
    else:
        detail = f"{death(status)} while {activity}."
        fix = "pin another build of the package that was being loaded."
        if status == -signal.SIGILL:
            fix = "use a build for this machine's CPU; this one has instructions that it lacks."
    return {"outcome": "fail", "detail": detail, "fix": fix}


def run_probe(
    job: dict[str, Any], deadline: float, environment: dict[str, str], scratch: Path
) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    request, answer, activity, log = (folder / n for n in ("job", "answer", "doing", "log"))
    request.write_text(json.dumps(job), encoding="utf-8")
    activity.write_text("starting", encoding="utf-8")
    started = time.monotonic()
    with log.open("wb+") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.child", request, answer],
            env={**environment, DOING: str(activity)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status = wait_for(process, deadline)
        output.seek(max(0, log.stat().st_size - LOG_BYTES))
        text = output.read().decode(errors="replace")
    if status == 0 and answer.exists():
        result = json.loads(answer.read_text(encoding="utf-8"))
    else:
        result = unanswered(status, deadline, activity.read_text(encoding="utf-8"))
    return {**result, "log": text, "seconds": round(time.monotonic() - started, 2)}


def main(plan_file: str, scratch_folder: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    plan = json.loads(Path(plan_file).read_text(encoding="utf-8"))
    scratch = Path(scratch_folder)
    targets: dict[str, int] = plan["targets"]
    environment = probe_environment(scratch, with_driver_stub=any(targets.values()))
    for probe in plan["probes"]:
        waiting = list(targets)
        while waiting:
            expect = {**probe["expect"], "capability": targets[waiting[0]]}
            job = {"module": probe["module"], "expect": expect}
            result = run_probe(job, plan["deadline"], environment, scratch)
            # A probe that never asked which GPU it is on has answered for all of them.
            count = 1 if result.pop("per_target", False) else len(waiting)
            answered, waiting = waiting[:count], waiting[count:]
            line = json.dumps({"name": probe["name"], "targets": answered, **result})
            print(MARKER + line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
