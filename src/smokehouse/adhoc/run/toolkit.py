"""The CUDA toolkit that a run on bare pins compiles with."""

from collections.abc import Sequence

from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.errors import SmokehouseError
from smokehouse.hardware.cuda import NVCC, PARTS_OF_NVCC
from smokehouse.hardware.systems import numbers
from smokehouse.lock.resolve import NEWEST_GLIBC, resolve
from smokehouse.lock.uv import ResolverInput, Unresolved
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.wheel import Wheel

RUNTIME = "nvidia-cuda-runtime"
_COMPILER = (NVCC, "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl")
_LIBRARIES = (RUNTIME, "nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-curand")  # for their headers


def release_of(wheels: Sequence[Wheel], name: str) -> tuple[int, ...]:
    return next((numbers(w.version)[:2] for w in wheels if w.name.startswith(name)), ())


def has_whole_toolkit(wheels: Sequence[Wheel]) -> bool:
    """A resolver is free to mix parts of several releases, and often does."""
    releases = {release_of(wheels, name) for name in (NVCC, *PARTS_OF_NVCC)}
    return len(releases) == 1 and releases != {()}


def toolkit_to_lend(wheels: Sequence[Wheel], stack: Stack, catalog: Catalog) -> list[Wheel]:
    """NVIDIA's wheels of the stack's own CUDA, as a host with a toolkit would have it.

    There are none before CUDA 13, and a stack without FlashInfer has no use for them.
    """
    names = {wheel.name for wheel in wheels}
    if RUNTIME not in names or names.isdisjoint(BACKENDS["flashinfer"].packages):
        return []
    specifier = "=={}.{}.*".format(*release_of(wheels, RUNTIME))
    pins = tuple(Pin(name, specifier) for name in _COMPILER)
    try:
        resolved = resolve(ResolverInput(stack.python, NEWEST_GLIBC, pins, None), stack, catalog)
    except (Unresolved, SmokehouseError):
        return []
    compiler = [wheel for wheel in resolved if wheel.name in _COMPILER]
    return [*compiler, *(wheel for wheel in wheels if wheel.name in _LIBRARIES)]
