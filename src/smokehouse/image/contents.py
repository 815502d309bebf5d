"""What goes into a stack's image, worked out from its lock."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from smokehouse.engines.vllm.backends import PREBUILT_FLASHINFER
from smokehouse.hardware.cuda import NVCC, runtime_major
from smokehouse.lock.lockfile import Entry, Lock
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.wheel import Wheel

PREFIX = "/opt/venv"
CACHE = "/cache"
LOCK_IN_IMAGE = "/etc/smokehouse/lock.json"
ENTRYPOINT = (f"{PREFIX}/bin/python", "-E", "-s", "-B", "/etc/smokehouse/entrypoint.py")
USER = "10001:10001"
OWN_LAYER_BYTES = 30_000_000
# With vLLM and the lock that is 58 layers at most. overlay2 takes 125, the system's included.
MAX_OWN_LAYERS, GROUPS = 40, 16

ADDED = "/opt/added"  # where pip installs, in a derived image
CONDA = "/opt"  # Each part of conda's has a folder there.

# By the wheel that has it: its folder before CUDA 13, and what run-time compilers link against.
_OF_WHEELS = {
    "nvidia-cuda-runtime": ("cuda_runtime", ["libcudart.so.{}"]),
    "nvidia-cublas": ("cublas", ["libcublas.so.{}", "libcublasLt.so.{}"]),
    "nvidia-cuda-nvrtc": ("cuda_nvrtc", ["libnvrtc.so.{}"]),
    "nvidia-curand": ("curand", []),
}
_STATIC = ("libcudart_static.a", "libcudadevrt.a")


@dataclass(frozen=True)
class Toolkit:
    folder: str
    libraries: list[str]
    includes: list[str]  # the wheels' headers, where the folder lacks them


def apt_packages(stack: Stack) -> list[str]:
    """Triton and torch.compile call a compiler at run time, whatever the backend."""
    pinned = {package.partition("=")[0] for package in stack.apt}
    return sorted({"ca-certificates", "g++", *stack.own_apt} - pinned | set(stack.apt))


def bake_hooks(stack: Stack, lock: Lock) -> list[str]:
    """A stack that has FlashInfer's own prebuilt modules keeps them."""
    if not stack.bake:
        return []
    is_prebuilt = PREBUILT_FLASHINFER in lock.names
    return ["baked_triton.py"] + ([] if is_prebuilt else ["flashinfer_jit_cache.py"])


def interpreter(lock: Lock) -> str:
    folder = f"{CONDA}/python/bin/" if lock.conda_part("python") else ""
    return f"{folder}python{lock.python}"


def toolkit(lock: Lock) -> Toolkit | None:
    if lock.toolkit:
        return conda_toolkit(lock.versions, lock.python, PREFIX, CONDA)
    return toolkit_in(lock.versions, lock.python, PREFIX)


def conda_toolkit(versions: Mapping[str, str], python: str, prefix: str, conda: str) -> Toolkit:
    major = runtime_major(versions)
    nvidia = f"{prefix}/lib/python{python}/site-packages/nvidia"
    libraries, includes = [], []
    for wheel, (old_folder, names) in _OF_WHEELS.items():
        if wheel in versions or f"{wheel}-cu{major}" in versions:
            folder = f"{nvidia}/cu{major}" if wheel in versions else f"{nvidia}/{old_folder}"
            libraries += [f"{folder}/lib/{name.format(major)}" for name in names]
            includes.append(f"{folder}/include")
    # The runtime's headers are the toolkit's own.
    return Toolkit(f"{conda}/toolkit", libraries, list(dict.fromkeys(includes[1:])))


def toolkit_in(versions: Mapping[str, str], python: str, prefix: str) -> Toolkit | None:
    """What NVIDIA's wheels give of one, once they are installed under `prefix`."""
    if NVCC not in versions:
        return None
    major = versions[NVCC].partition(".")[0]
    folder = f"{prefix}/lib/python{python}/site-packages/nvidia/cu{major}"
    names = [name for wheel, (_, own) in _OF_WHEELS.items() if wheel in versions for name in own]
    names += _STATIC if "nvidia-cuda-runtime" in versions else ()
    return Toolkit(folder, [f"{folder}/lib/{name.format(major)}" for name in names], [])


def _own_layers(lock: Lock) -> list[Entry]:
    """The big wheels, those that change least first."""
    others = [wheel for wheel in lock.wheels if wheel.name != "vllm"]
    by_size = sorted(others, key=lambda wheel: -wheel.size)[:MAX_OWN_LAYERS]
    return sorted(
        (wheel for wheel in by_size if wheel.size >= OWN_LAYER_BYTES),
        key=lambda w: (not w.name.startswith("nvidia-"), w.name not in ("torch", "triton"), w.name),
    )


def _groups(lock: Lock) -> list[list[Entry]]:
    """A small wheel's group depends on its name alone, so a new pin changes that group alone."""
    taken = {"vllm", *(wheel.name for wheel in _own_layers(lock))}
    groups: list[list[Entry]] = [[] for _ in range(GROUPS)]
    for wheel in lock.wheels:
        if wheel.name not in taken:
            groups[zlib.crc32(wheel.name.encode()) % GROUPS].append(wheel)
    return groups


def _around(small: list[list[Entry]], lock: Lock) -> list[list[Entry]]:
    last = [entry for entry in lock.packages if entry.name == "vllm"]
    return [layer for layer in (*([wheel] for wheel in _own_layers(lock)), *small, last) if layer]


def built_layers(lock: Lock, built: Wheel | None) -> list[list[Wheel]]:
    """In the order of installing, which decides whose file wins where two wheels have one."""
    wheels = {entry.name: entry for entry in lock.installed(built) if isinstance(entry, Wheel)}
    layers = []
    for entries in _around(_groups(lock), lock):
        layers.append([wheels[entry.name] for entry in entries if entry.name in wheels])
    return layers


def steps(lock: Lock) -> list[list[Entry]]:
    """The same order for the Dockerfile, with the groups as one step."""
    return _around([[wheel for group in _groups(lock) for wheel in group]], lock)


def labels(stack: Stack, lock: Lock) -> dict[str, str]:
    """Less the two that name the base, which is a build argument."""
    # GitHub links a package to its repository by this label.
    source = {"org.opencontainers.image.source": stack.repository} if stack.repository else {}
    return {
        **source,
        "org.opencontainers.image.title": stack.name,
        "org.opencontainers.image.description": "vLLM's OpenAI-compatible server",
        "org.opencontainers.image.version": lock.vllm_version,
        "io.smokehouse.stack": stack.name,
        "io.smokehouse.targets": ",".join(target.name for target in stack.targets),
        "io.smokehouse.lock": f"sha256:{lock.checksum}",
    }
