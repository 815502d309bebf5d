"""Whether this machine is the target. The other forward probes run only if it is."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from .. import machine
from ..outcome import NotRun, Seen
from ..start import uses_compat

_NAMES = {"cpu-avx512": "AVX-512", "cpu-avx2": "AVX2 and no AVX-512", None: "no AVX2"}


def _matched(pattern: str, file: str) -> str | None:
    path = Path(file)
    found = path.is_file() and re.search(pattern, path.read_text("utf-8", "replace"))
    return found[1] if found else None


def _cpu(target: str) -> Seen:
    name = _matched(r"model name\s*: (.*)", "/proc/cpuinfo") or "this CPU"
    if (has := machine.cpu_target()) != target:
        raise NotRun(
            f"needs a CPU with {_NAMES[target]}, since vLLM picks its library by the CPU. "
            f"{name} has {_NAMES[has]}."
        )
    return Seen(f"{name} has {_NAMES[target]}.", {"hardware": {"name": name}})


def run(expect: dict[str, Any]) -> Seen:
    if not expect["capability"]:
        return _cpu(expect["target"])
    driver = machine.ask_driver()
    found = {"uses_compat": True} if uses_compat(expect, driver) else {}
    rule = expect.get("compat")
    if rule and not found and 0 < driver.cuda // 1000 < rule["stack_cuda"] // 1000:
        raise NotRun(
            f"needs a driver for CUDA {rule['stack_cuda'] // 1000}, or a driver and a card that "
            f"the forward-compatible libraries support. This one runs CUDA {driver.cuda_name}."
        )
    if 0 < driver.cuda < expect["oldest_cuda"]:
        raise NotRun(
            f"needs driver {expect['oldest_driver']} or later, and this machine's runs CUDA up to "
            f"{driver.cuda_name}."
        )
    fitting = [gpu for gpu in driver.gpus if gpu.capability == expect["capability"]]
    if not fitting:
        here = f"here is {', '.join(dict.fromkeys(map(str, driver.gpus)))}"
        absence = expect.get("no_gpus") or driver.trouble
        raise NotRun(f"needs {expect['needs']}, and {here if driver.gpus else absence}.")
    version = _matched(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", "/proc/driver/nvidia/version")
    visible = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    cards = [visible[gpu.number] if visible else str(gpu.number) for gpu in fitting]
    hardware = {"name": fitting[0].name, "driver": version, "cuda": driver.cuda_name}
    detail = f"{fitting[0]}, with driver {version or 'unknown'} for CUDA {driver.cuda_name}."
    if found:
        detail += f" The forward-compatible libraries {expect['compat']['version']} are used."
    return Seen(detail, {"hardware": hardware, "cards": cards, **found})
