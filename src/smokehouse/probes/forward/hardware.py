"""Whether this machine is the target. The other forward probes run only if it is."""

from __future__ import annotations

import os
import re
from pathlib import Path

from smokehouse.portable import machine
from smokehouse.probes.outcome import Account, CannotTell, Learned
from smokehouse.probes.start import uses_compat
from smokehouse.run.protocol import Device, Known

_NAMES = {"cpu-avx512": "AVX-512", "cpu-avx2": "AVX2 and no AVX-512", None: "no AVX2"}


def _matched(pattern: str, file: str) -> str | None:
    path = Path(file)
    found = path.is_file() and re.search(pattern, path.read_text("utf-8", "replace"))
    return found[1] if found else None


def _cpu(target: str) -> Account:
    name = _matched(r"model name\s*: (.*)", "/proc/cpuinfo") or "this CPU"
    if (has := machine.cpu_target()) != target:
        raise CannotTell(
            f"needs a CPU with {_NAMES[target]}, since vLLM picks its library by the CPU. "
            f"{name} has {_NAMES[has]}."
        )
    return Account(f"{name} has {_NAMES[target]}.", Learned(hardware=Device(name)))


def run(known: Known) -> Account:
    if not known.capability:
        return _cpu(known.target)
    driver = machine.ask_driver()
    rule, with_compat = known.compat, uses_compat(known, driver)
    if rule and not with_compat and 0 < driver.cuda // 1000 < rule["stack_cuda"] // 1000:
        raise CannotTell(
            f"needs a driver for CUDA {rule['stack_cuda'] // 1000}, or a driver and a card that "
            f"the forward-compatible libraries support. This one runs CUDA {driver.cuda_name}."
        )
    if 0 < driver.cuda < known.oldest_cuda:
        raise CannotTell(
            f"needs driver {known.oldest_driver} or later, and this machine's runs CUDA up to "
            f"{driver.cuda_name}."
        )
    fitting = [gpu for gpu in driver.gpus if gpu.capability == known.capability]
    if not fitting:
        here = f"here is {', '.join(dict.fromkeys(map(str, driver.gpus)))}"
        absence = known.why_no_gpu or driver.trouble
        example = f", such as the {known.product}" if known.product else ""
        raise CannotTell(
            f"needs a GPU of {known.target}{example}, and {here if driver.gpus else absence}."
        )
    version = _matched(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", "/proc/driver/nvidia/version")
    visible = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    cards = [visible[gpu.number] if visible else str(gpu.number) for gpu in fitting]
    hardware = Device(fitting[0].name, version, driver.cuda_name)
    detail = f"{fitting[0]}, with driver {version or 'unknown'} for CUDA {driver.cuda_name}."
    if rule and with_compat:
        detail += f" The forward-compatible libraries {rule['version']} are used."
    return Account(
        detail, Learned(hardware=hardware, visible_cards=tuple(cards), uses_compat=with_compat)
    )
