"""What goes into a stack's image, worked out from its lock."""

from dataclasses import dataclass
from typing import Any

from smokehouse.hardware.backends import BACKENDS
from smokehouse.hardware.cuda import NVCC
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.wheel import Wheel

PREFIX = "/opt/venv"
CACHE = "/cache"
LOCK_IN_IMAGE = "/etc/smokehouse/lock.json"
OWN_LAYER_BYTES = 100_000_000
MAX_OWN_LAYERS = 40  # overlay2 takes 125 layers in all

# What run-time compilers link against, by the wheel that has it.
_LINKED = {
    "nvidia-cuda-runtime": ("libcudart.so.{}", "libcudart_static.a", "libcudadevrt.a"),
    "nvidia-cublas": ("libcublas.so.{}", "libcublasLt.so.{}"),
    "nvidia-cuda-nvrtc": ("libnvrtc.so.{}",),
}


@dataclass(frozen=True)
class Toolkit:
    folder: str
    libraries: list[str]


def apt_packages(stack: Stack) -> list[str]:
    """Triton and torch.compile call a compiler at run time, whatever the backend."""
    pinned = {package.partition("=")[0] for package in stack.apt}
    return sorted({"ca-certificates", "g++", *stack.own_apt} - pinned | set(stack.apt))


def toolkit(lock: Lock) -> Toolkit | None:
    if not (nvcc := lock.package(NVCC)):
        return None
    major = nvcc.version.partition(".")[0]
    names = [
        n.format(major) for wheel, names in _LINKED.items() if lock.package(wheel) for n in names
    ]
    return Toolkit(f"{PREFIX}/lib/python{lock.python}/site-packages/nvidia/cu{major}", names)


def layers(lock: Lock) -> list[list[Wheel]]:
    """The big wheels one by one, those that change least first; the small ones; then vLLM."""
    last = [wheel for wheel in lock.packages if wheel.name == "vllm"]
    others = [wheel for wheel in lock.packages if wheel not in last]
    by_size = sorted(others, key=lambda wheel: -wheel.size)[:MAX_OWN_LAYERS]
    big = [wheel for wheel in by_size if wheel.size >= OWN_LAYER_BYTES]
    big.sort(
        key=lambda w: (not w.name.startswith("nvidia-"), w.name not in ("torch", "triton"), w.name)
    )
    small = [wheel for wheel in others if wheel not in big]
    return [layer for layer in (*([wheel] for wheel in big), small, last) if layer]


def start_settings(lock: Lock) -> dict[str, Any]:
    """What the entrypoint needs to know."""
    settings: dict[str, Any] = {"format": 1}
    can_compile = lock.package(NVCC) or lock.package("flashinfer-jit-cache")
    if lock.package("flashinfer-python") and not can_compile:
        settings["fallback"] = {
            "backend": BACKENDS["triton"].vllm_names[0],
            "capabilities": BACKENDS["flashinfer"].may_be_default_on,
        }
    return settings
