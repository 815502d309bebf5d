"""Which card or CPU is here, real or virtual, and how the entrypoint would start on it."""

from __future__ import annotations

import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from smokehouse.portable import baked, compat, machine
from smokehouse.probes.outcome import Account, CannotTell, Learned, doing
from smokehouse.run.protocol import Device, Known, Probe, Serving
from smokehouse.virtual_gpu.program import build_program, run_program

_NAMES = {"cpu-avx512": "AVX-512", "cpu-avx2": "AVX2 and no AVX-512", None: "no AVX2"}


def uses_compat(known: Known, driver: machine.Driver) -> bool:
    rule = known.compat
    if not (rule and driver.gpus and compat.is_needed(rule, driver.cuda, known.capability)):
        return False
    own = [gpu for gpu in driver.gpus if gpu.capability == known.capability]
    return not any(compat.obstacle(rule, machine.host_driver(), gpu.name) for gpu in own)


def as_started(environment: dict[str, str], probe: Probe, known: Known) -> dict[str, str]:
    if isinstance(probe.expect, Serving) and probe.expect.entrypoint:  # It does all this by itself.
        return environment
    if known.compat and known.uses_compat:
        environment = compat.with_libraries(known.compat, environment)
    return baked.with_baked([known.capability], environment)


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


def real_card(known: Known) -> Account:
    """Whether this machine is the target. The other forward probes run only if it is."""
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
    learned = Learned(hardware=hardware, visible_cards=tuple(cards), uses_compat=with_compat)
    return Account(detail, learned)


def virtual_card(known: Known) -> Account:
    """The virtual card answers as the target would. The other launch probes run only if it does."""
    card, driver = known.card, machine.ask_driver()
    if not card or [gpu.name for gpu in driver.gpus] != [card.name] * card.count:
        raise CannotTell(
            f"the virtual card does not answer: {driver.trouble or 'another one does'}."
        )
    text = (
        f"a virtual {driver.gpus[0]} of {card.memory / 2**30:.0f} GiB, with driver "
        f"{card.driver.version} for CUDA {driver.cuda_name}."
    )
    device = Device(card.name, card.driver.version, driver.cuda_name)
    learned = Learned(virtual_card=device, uses_compat=uses_compat(known, driver))
    if known.compat and learned.uses_compat:
        text += f" The forward-compatible libraries {known.compat['version']} are used."
    return Account(text, learned)


def program(known: Known) -> Account:
    """What this card, real or virtual, answers to the virtual card's own test program."""
    toolkit = Path(sysconfig.get_path("platlib"), "nvidia/cu13")
    if not (toolkit / "bin/nvcc").exists():
        raise CannotTell("the program needs a stack that has CUDA 13's nvcc.")
    try:
        doing("compiling the program")
        built = build_program(toolkit, Path(tempfile.mkdtemp()))
        doing("running the program")
        answers = run_program(built)
    except subprocess.CalledProcessError as error:
        raise CannotTell(f"the program did not run: {error}") from error
    return Account(f"it gave {len(answers)} answers.", Learned(answers=answers))
