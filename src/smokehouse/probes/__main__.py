"""Run each probe of a plan in its own process, under its deadline. Print one line a result.

python -m smokehouse.probes PLAN SCRATCH
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..virtual_gpu.build import CannotBuild
from . import driver_stub
from .isolation import isolate
from .launch.virtual_machine import VirtualMachine
from .model_files import checksum, checksum_without_weights
from .protocol import HEADER, MARKER, is_wanted
from .start import as_started
from .supervise import fresh_process, run_probe

OFFLINE = dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1")


@functools.cache
def _stub_folder(scratch: Path) -> Path:
    return driver_stub.install(scratch / "driver").parent


def environment_for(rung: str, found: dict[str, Any], scratch: Path) -> dict[str, str]:
    environment = {**os.environ, **OFFLINE, "PYTHONFAULTHANDLER": "1"}
    if rung in ("launch", "forward"):  # The image's own HOME and USER, as a server has them.
        environment |= {"TMPDIR": str(scratch), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path.home() / "inductor"))
        if cards := found.get("cards"):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        return environment
    environment |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(scratch))
    # Hides a real GPU, and keeps vLLM from swapping Triton for a placeholder when it finds none.
    environment |= {"USER": "smokehouse", "CUDA_VISIBLE_DEVICES": "", "FLASHINFER_NO_DOWNLOAD": "1"}
    if found["capability"]:
        paths = [str(_stub_folder(scratch)), environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    return environment


def _not_run(detail: str) -> dict[str, Any]:
    return {"outcome": "not-run", "detail": detail, "log": "", "seconds": 0}


class Harness:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._machines: dict[tuple[str, int], VirtualMachine] = {}  # by target and cards

    def result_of(self, probe: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
        """With what the result depends on beyond the image: the probe's revision, and its model."""
        about = {"revision": probe["revision"]}
        if model := probe["expect"].get("model"):
            try:  # Before the deadline starts, since a large model takes minutes.
                folder = Path(model["folder"])
                contents = (
                    checksum(folder) if model["needs_weights"] else checksum_without_weights(folder)
                )
            except OSError as error:
                return _not_run(
                    f"needs the model at {model['folder']}, readable by any user "
                    f"({error.strerror}). {model['hint']}"
                )
            about["model"] = {"path": model["path"], "contents": contents}
        return self._run(probe, found) | about

    def _run(self, probe: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
        job = {"module": probe["module"], "expect": {**found, **probe["expect"]}}
        job |= {key: probe[key] for key in ("log_bytes", "longest") if key in probe}
        environment = environment_for(probe["rung"], found, self._scratch)
        if probe["rung"] == "forward":
            environment = as_started(environment, job["expect"])
        if probe["rung"] != "launch":
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            return run_probe(job, probe["deadline"], fresh_process(environment), folder)
        machine = (found["target"], probe["expect"].get("gpus", 1))
        if machine not in self._machines:
            self.close()
            try:
                self._machines[machine] = VirtualMachine(job["expect"], environment, self._scratch)
            except CannotBuild as error:
                return _not_run(f"there is no virtual card here, since {error}.")
        return self._machines[machine].run(probe, job)

    def close(self) -> None:
        while self._machines:
            self._machines.popitem()[1].close()


def _run_all(plan: dict[str, Any], harness: Harness) -> None:
    targets: dict[str, dict[str, Any]] = plan["targets"]  # what is known of each, and grows
    for probe in plan["probes"]:
        is_on_a_card = probe["rung"] in ("launch", "forward")
        waiting = [name for name, found in targets.items() if is_wanted(probe, found)]
        while waiting:
            result = harness.result_of(probe, targets[waiting[0]])
            # A probe that never asked which GPU it is on has answered for all of them.
            count = 1 if result.pop("per_target", False) or is_on_a_card else len(waiting)
            answered, waiting = waiting[:count], waiting[count:]
            for name in answered:
                targets[name].update(result.get("found", {}))
            print(MARKER + json.dumps({"name": probe["name"], "targets": answered, **result}))
            sys.stdout.flush()


def main(plan_file: str, scratch_folder: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A hang is ended with SIGABRT.
    plan = json.loads(Path(plan_file).read_text(encoding="utf-8"))
    if "job" in plan:
        print(HEADER + json.dumps(plan["job"]), flush=True)
    if "isolate" in plan and (reason := isolate(plan["isolate"])):
        for found in plan["targets"].values():
            found["not_isolated"] = reason
    if "compile_jobs" in plan:  # Left alone, ninja starts more compilers than memory may hold.
        os.environ.setdefault("MAX_JOBS", str(plan["compile_jobs"]))
    os.environ.update(plan["environment"])
    with contextlib.closing(Harness(Path(scratch_folder))) as harness:
        _run_all(plan, harness)


if __name__ == "__main__":
    main(*sys.argv[1:])
