"""The entrypoint of a stack's image: its scripts, and the start.json that they read."""

from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.backends import BACKENDS, fallback_rule
from smokehouse.engines.vllm.layout import name_in_version
from smokehouse.hardware import cuda
from smokehouse.hardware.compat import FOLDER as COMPAT_FOLDER
from smokehouse.hardware.systems import numbers
from smokehouse.hardware.targets import usual_product
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.portable import baked, compat, machine

_RUNTIME = Path(__file__).with_name("runtime")
ENTRYPOINT_SCRIPTS = {
    "entrypoint.py": _RUNTIME / "entrypoint.py",
    "preflight.py": _RUNTIME / "preflight.py",
    "machine.py": Path(machine.__file__),
    "fallback.py": _RUNTIME / "fallback.py",
    "folders.py": _RUNTIME / "folders.py",
    "compat.py": Path(compat.__file__),
    "baked.py": Path(baked.__file__),
}
SITE_SCRIPT = _RUNTIME / "smokehouse_site.py"

# sm90 and sm100 have other defaults, and no earlier release runs on these cards.
_TAKE_FLASH_ATTENTION_2_AS_PTX = (110, 120, 121)
_FIRST_FOR_THOSE_CARDS = "0.7.0"


def entrypoint_texts(lock: Lock) -> dict[str, str]:
    """In entrypoint.py, @role@ stands for the file that has that role in the locked vLLM."""
    texts = {name: path.read_text("utf-8") for name, path in ENTRYPOINT_SCRIPTS.items()}
    for role in ("arguments", "cuda-platform"):
        module = name_in_version(lock.vllm_version or "0", "modules", role)
        file = module.removeprefix("vllm.").replace(".", "/") + ".py"
        texts["entrypoint.py"] = texts["entrypoint.py"].replace(f"@{role}@", file)
    return texts


def fallback_of(stack: Stack, lock: Lock) -> dict[str, Any] | None:
    return fallback_rule(lock.names, lock.toolkit, stack.targets, stack.promises)


def start_settings(stack: Stack, lock: Lock, compat_folder: str = COMPAT_FOLDER) -> dict[str, Any]:
    return {
        "format": 1,
        "targets": {target.name: usual_product(target) for target in stack.targets},
        "cuda": _cuda(stack, lock) if stack.is_gpu else None,
        "backends": _backends(stack, lock),
        "fallback": fallback_of(stack, lock),
        "compat": lock.compat_rule(stack.cuda, compat_folder),
    }


def _cuda(stack: Stack, lock: Lock) -> dict[str, Any]:
    major = lock.cuda_major(stack.cuda)
    version = lock.vllm_version or "0"
    library = name_in_version(version, "libraries", "flash-attention-2", _FIRST_FOR_THOSE_CARDS)
    drivers = {
        isa: (cuda.as_number(toolkit), driver)
        for isa, (toolkit, driver) in cuda.PTX_TOOLKITS.items()
        if numbers(toolkit)[0] >= major
    }
    ptx = {
        "library": library.replace(".", "/") + ".abi3.so",
        "capabilities": _TAKE_FLASH_ATTENTION_2_AS_PTX,
        "drivers": drivers,
    }
    return {"major": major, "driver": cuda.driver_for_runtime(major), "ptx": ptx}


def _backends(stack: Stack, lock: Lock) -> dict[str, dict[str, Any]]:
    """By vLLM's spelling: the lowest capability, and what the image lacks for it."""
    lacks = {name: name for name in ("xformers", "triton") if name not in lock.names}
    if lock.names.isdisjoint(BACKENDS["flashinfer"].packages):
        lacks["flashinfer"] = "FlashInfer"
    elif fallback_of(stack, lock) and not lock.toolkit:
        lacks["flashinfer"] = "nvcc"
    return {
        spelling: {"from": backend.lowest_capability, "lacks": lacks.get(backend.name)}
        for backend in BACKENDS.values()
        if backend.name != "cpu"
        for spelling in backend.spellings
    }
