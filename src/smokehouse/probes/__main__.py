"""Run each probe of a plan in its own process, under its deadline. Print one line a result.

python -m smokehouse.probes PLAN SCRATCH
"""

from __future__ import annotations

import functools
import json
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any

from . import driver_stub
from .model_files import checksum
from .protocol import HEADER, MARKER, is_wanted
from .supervise import run_probe

OFFLINE = dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE", "FLASHINFER_NO_DOWNLOAD"), "1")


@functools.cache
def _stub_folder(scratch: Path) -> Path:
    return driver_stub.install(scratch / "driver").parent


def environment_for(rung: str, found: dict[str, Any], scratch: Path) -> dict[str, str]:
    environment = {**os.environ, **OFFLINE, "PYTHONFAULTHANDLER": "1"}
    if rung == "forward":  # The image's own HOME and USER, as a server has them.
        environment |= {"TMPDIR": str(scratch), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        if cards := found.get("cards"):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        return environment
    environment |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(scratch))
    # Hides a real GPU, and keeps vLLM from swapping Triton for a placeholder when it finds none.
    environment |= {"USER": "smokehouse", "CUDA_VISIBLE_DEVICES": ""}
    if found["capability"]:
        paths = [str(_stub_folder(scratch)), environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    return environment


def _result_of(
    probe: dict[str, Any], found: dict[str, Any], environment: dict[str, str], scratch: Path
) -> dict[str, Any]:
    """With what the result depends on beyond the image: the probe's revision, and its model."""
    about = {"revision": probe["revision"]}
    if model := probe["expect"].get("model"):
        try:  # Before the deadline starts, since a large model takes minutes.
            about["model"] = {"path": model["path"], "contents": checksum(Path(model["folder"]))}
        except OSError as error:
            detail = (
                f"needs the model at {model['folder']}, readable by any user ({error.strerror}). "
                f"{model['hint']}"
            )
            return {"outcome": "not-run", "detail": detail, "log": "", "seconds": 0}
    job = {"module": probe["module"], "expect": {**found, **probe["expect"]}}
    return run_probe(job, probe["deadline"], environment, scratch) | about


def main(plan_file: str, scratch_folder: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A hang is ended with SIGABRT.
    plan = json.loads(Path(plan_file).read_text(encoding="utf-8"))
    scratch = Path(scratch_folder)
    targets: dict[str, dict[str, Any]] = plan["targets"]  # what is known of each, and grows
    if "job" in plan:
        print(HEADER + json.dumps(plan["job"]), flush=True)
    for probe in plan["probes"]:
        is_forward = probe["rung"] == "forward"
        waiting = [name for name, found in targets.items() if is_wanted(probe, found)]
        while waiting:
            found = targets[waiting[0]]
            environment = environment_for(probe["rung"], found, scratch) | plan["environment"]
            result = _result_of(probe, found, environment, scratch)
            # A probe that never asked which GPU it is on has answered for all of them.
            count = 1 if result.pop("per_target", False) or is_forward else len(waiting)
            answered, waiting = waiting[:count], waiting[count:]
            for name in answered:
                targets[name].update(result.get("found", {}))
            print(MARKER + json.dumps({"name": probe["name"], "targets": answered, **result}))
            sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
