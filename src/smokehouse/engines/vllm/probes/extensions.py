"""Every native library in the vLLM wheel loads."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import libraries
from smokehouse.probes import machine
from smokehouse.probes.installed import REBUILD, libraries_of, load_library, module_name, require
from smokehouse.probes.outcome import Failed, NotRun, death, per_target
from smokehouse.probes.supervise import lacking_for

_TOOLKIT_LIBRARY = re.compile(
    r"/\S*/lib(?:cudart|cublas|cudnn|nccl|nvrtc|cusparse|cufft)\S*\.so\S*"
)


def _toolkit_outside_prefix() -> list[str]:
    mapped = _TOOLKIT_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))
    return sorted({path for path in mapped if not path.startswith(os.path.realpath(sys.prefix))})


def _load_alone(file: str, path: Path, target: str) -> list[str]:
    """Load in a fork: one library cannot mask another's missing need, or end the rest's turn."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as report:
        child = os.fork()
        if child == 0:
            try:
                try:
                    load_library("vllm", file, path)
                    json.dump({"outside": _toolkit_outside_prefix()}, report)
                except Failed as failure:
                    json.dump({"cause": str(failure), "fix": failure.fix}, report)
                report.flush()
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report.seek(0)
        text = report.read()
    if status == -9:
        raise NotRun(f"killed from outside while loading {file}, most likely for lack of memory.")
    if status or not text:
        if status == -signal.SIGILL and (lacking := lacking_for(target)):
            raise NotRun(f"loading {file} needs a CPU with {lacking}.")
        fix = "pin a vLLM that was built for this torch and this CPU."
        raise Failed(f"{death(status)} while loading {file}.", fix)
    answer = json.loads(text)
    if "cause" in answer:
        raise Failed(answer["cause"], answer["fix"])
    return list(answer["outside"])


def _too_new_for_this_cpu() -> list[str]:
    """A CPU build has a library for each ISA, and loading one for a better CPU is SIGILL."""
    if not libraries("cpu-avx2"):
        return []
    if machine.cpu_target() != "cpu-avx512":
        return [*libraries("cpu"), *libraries("cpu-avx512")]
    if "avx512_bf16" not in machine.cpu_features():
        return list(libraries("cpu"))
    return []


def _link_alone(file: str, path: Path) -> None:
    """The loader binds every symbol, as for `ldd -r`, and runs none of the library's code."""
    if not path.is_file():
        raise Failed(f"{file} is in the vllm wheel, but not in the image.", REBUILD)
    torch = Path(str(require("torch", "torch").__file__)).with_name("lib")
    environment = dict.fromkeys(("LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"), "1")
    environment["LD_LIBRARY_PATH"] = f"{torch}:{os.environ.get('LD_LIBRARY_PATH', torch)}"
    done = subprocess.run(
        ["/lib64/ld-linux-x86-64.so.2", path],
        env=environment,
        capture_output=True,
        errors="replace",
    )
    unmet = re.findall(
        r"(\S+) => not found|undefined symbol: (?!_?Py)(\S+)", done.stdout + done.stderr
    )
    if unmet or done.returncode:
        lacking = ", ".join("".join(each) for each in unmet[:3]) or done.stderr.strip()
        fix = "pin a vLLM that was built for this torch, or add the library's package to `apt`."
        raise Failed(f"{file} does not link: {lacking}.", fix)


def run(expect: dict[str, Any]) -> str:
    installed = libraries_of("vllm")
    if not installed:
        raise Failed("the vLLM wheel has no compiled extension.", "pin a wheel of a full build.")
    require("torch", "torch")
    if not expect["capability"]:
        per_target()  # Whether SIGILL is the library's fault depends on the target.
    failures, outside = [], set()
    too_new = _too_new_for_this_cpu()
    for file, path in installed.items():
        try:
            if file in too_new:
                _link_alone(file, path)
            else:
                outside.update(_load_alone(file, path, expect["target"]))
        except Failed as failure:
            failures.append(failure)
    if failures:
        causes = " ".join(map(str, failures[:3]))
        count = f"{len(failures)} of {len(installed)} extensions do not load"
        raise Failed(f"{count}: {causes}", failures[0].fix)
    if outside and expect["on_host"]:
        raise NotRun(
            f"they load only with this machine's {', '.join(sorted(outside))}, which the image "
            "may lack. Smoke it in a container."
        )

    def listed(files: Iterable[str]) -> str:
        return ", ".join(module_name(file).removeprefix("vllm.") for file in files)

    if not too_new:
        return f"all {len(installed)} load: {listed(installed)}."
    loaded = listed(file for file in installed if file not in too_new)
    return f"these load: {loaded}. These link, and need a better CPU to load: {listed(too_new)}."
