"""What this machine has, asked of the NVIDIA driver and the CPU themselves. No torch is needed."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
from pathlib import Path
from typing import NamedTuple

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_NO_DEVICE = 100
# By feature: glibc's index of the CPUID leaf, the register from eax on, and the bit.
_CPU_BITS = {
    "avx2": (1, 1, 5),
    "avx512f": (1, 1, 16),
    "avx512dq": (1, 1, 17),
    "avx512bw": (1, 1, 30),
    "avx512vl": (1, 1, 31),
    "avx512_bf16": (6, 0, 5),
}


class Gpu(NamedTuple):
    number: int
    name: str
    capability: int

    def __str__(self) -> str:
        return f"{self.name} (sm{self.capability})"


class Driver(NamedTuple):
    cuda: int  # the newest CUDA that it runs, 13000 for 13.0; 0 with no driver
    gpus: list[Gpu]
    trouble: str  # why there are no GPUs

    @property
    def cuda_name(self) -> str:
        return f"{self.cuda // 1000}.{self.cuda % 1000 // 10}"


def ask_driver() -> Driver:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(0, [], "no NVIDIA driver is in the container")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    cuda, status = ask("cuDriverGetVersion"), library.cuInit(0)
    if status not in (0, _NO_DEVICE):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        reason = (text.value or b"unknown").decode(errors="replace")
        return Driver(cuda, [], f"the NVIDIA driver does not start (error {status}: {reason})")
    gpus = []
    for number in range(0 if status else ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", number), ctypes.create_string_buffer(256)
        library.cuDeviceGetName(name, len(name), device)
        major = ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append(Gpu(number, name.value.decode(errors="replace"), 10 * major + minor))
    return Driver(cuda, gpus, "" if gpus else "the NVIDIA driver shows no GPU")


def host_driver() -> str:
    """Such as 535.161.08, or nothing. NVML is the host's, whichever CUDA library is in use."""
    version = ctypes.create_string_buffer(80)
    with contextlib.suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1")
        library.nvmlInit_v2()
        library.nvmlSystemGetDriverVersion(version, len(version))
    return version.value.decode(errors="replace")


def has_nvcc() -> bool:
    homes = filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    return bool(shutil.which("nvcc")) or any(Path(home, "bin/nvcc").exists() for home in homes)


def cpu_features() -> set[str]:
    """From CPUID, through glibc. /proc/cpuinfo is the host's under an emulator."""
    leaf = ctypes.CDLL(None)["__x86_get_cpuid_feature_leaf"]
    leaf.restype = ctypes.POINTER(
        ctypes.c_uint32 * 8
    )  # four registers, then what of them is usable
    return {
        feature
        for feature, (index, register, bit) in _CPU_BITS.items()
        if leaf(index).contents[4 + register] >> bit & 1
    }


def cpu_target() -> str | None:
    """By the test with which vLLM picks its library."""
    features = cpu_features()
    if features >= {"avx512f", "avx512dq", "avx512bw", "avx512vl"}:
        return "cpu-avx512"
    return "cpu-avx2" if "avx2" in features else None
