"""Every native library in the vLLM wheel loads."""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from .installed import libraries_of, load_library, module_name, require
from .outcome import Failed, NotRun, death

_TOOLKIT_LIBRARY = re.compile(
    r"/\S*/lib(?:cudart|cublas|cudnn|nccl|nvrtc|cusparse|cufft)\S*\.so\S*"
)


def _toolkit_outside_prefix() -> list[str]:
    mapped = _TOOLKIT_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))
    return sorted({path for path in mapped if not path.startswith(os.path.realpath(sys.prefix))})


def _load_alone(file: str, path: Path) -> list[str]:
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
        fix = "pin a vLLM that was built for this torch and this CPU."
        raise Failed(f"{death(status)} while loading {file}.", fix)
    answer = json.loads(text)
    if "cause" in answer:
        raise Failed(answer["cause"], answer["fix"])
    return list(answer["outside"])


def run(expect: dict[str, Any]) -> str:
    libraries = libraries_of("vllm")
    if not libraries:
        raise Failed("the vLLM wheel has no compiled extension.", "pin a wheel of a full build.")
    require("torch", "torch")
    failures, outside = [], set()
    for file, path in libraries.items():
        try:
            outside.update(_load_alone(file, path))
        except Failed as failure:
            failures.append(failure)
    if failures:
        causes = " ".join(map(str, failures[:3]))
        count = f"{len(failures)} of {len(libraries)} extensions do not load"
        raise Failed(f"{count}: {causes}", failures[0].fix)
    if outside and expect["on_host"]:
        raise NotRun(
            f"they load only with this machine's {', '.join(sorted(outside))}, which the image "
            "may lack. Smoke it in a container."
        )
    names = ", ".join(module_name(file).removeprefix("vllm.") for file in libraries)
    return f"all {len(libraries)} load: {names}."
