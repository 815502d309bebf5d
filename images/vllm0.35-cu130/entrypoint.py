"""Start `vllm serve` with the container's arguments, as any user and on a read-only root."""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"
VLLM = Path(sysconfig.get_path("purelib"), "vllm")


def prepare_folders() -> None:
    cache = os.environ["HOME"]
    if not os.access(cache, os.W_OK):
        sys.exit(f"smokehouse: UID {os.getuid()} cannot write to {cache}. Mount a volume there.")
    if not os.access(os.environ.get("TMPDIR", "/tmp"), os.W_OK):
        os.environ["TMPDIR"] = f"{cache}/tmp-{os.getuid()}"
        Path(os.environ["TMPDIR"]).mkdir(exist_ok=True)


def gpu_capability() -> int | None:
    """Of the first visible GPU, which is the one that vLLM chooses a backend by."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)  # COMPUTE_CAPABILITY_MAJOR
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)  # COMPUTE_CAPABILITY_MINOR
    )
    return None if failed else major.value * 10 + minor.value


def mentions(file: Path, pattern: str) -> bool:
    return file.is_file() and bool(re.search(pattern.encode(), file.read_bytes()))


def arguments_name_backend(arguments: list[str]) -> bool:
    line = " " + " ".join(arguments)
    if re.search(
        r" --attention[-_]backend| (--attention[-_]config|-ac)(\.|[ =]\{[^}]*\")backend", line
    ):
        return True
    config = re.search(r" --config[ =](\S+)", line)
    return bool(config and mentions(Path(config[1]), r"(?m)^[^#]*attention[-_](backend|config)"))


def backend_without_nvcc() -> str | None:
    """The backend to take where vLLM would choose FlashInfer, which compiles at its first call."""
    fallback = json.loads(Path(__file__).with_name("start.json").read_bytes()).get("fallback")
    if not fallback or os.environ.get("SMOKEHOUSE_FALLBACK", "").lower() in ("0", "off"):
        return None
    backend = str(fallback["backend"])
    homes = (os.environ.get("CUDA_HOME", ""), "/usr/local/cuda")
    if shutil.which("nvcc") or any(Path(home, "bin/nvcc").exists() for home in homes if home):
        return None
    if not mentions(VLLM / "platforms/cuda.py", rf"\b{backend}\b"):
        return None  # A vLLM that does not know it is too old to choose FlashInfer unasked.
    if (capability := gpu_capability()) not in fallback["capabilities"]:
        return None
    print(
        f"smokehouse: using {backend} on sm{capability}, since FlashInfer needs nvcc and this "
        "image has none. Name a backend, or set SMOKEHOUSE_FALLBACK=off, to choose otherwise.",
        file=sys.stderr,
        flush=True,
    )
    return backend


def main(arguments: list[str]) -> None:
    prepare_folders()
    if not arguments_name_backend(arguments):
        backend = os.environ.get(BACKEND_VARIABLE) or backend_without_nvcc()
        # Later releases dropped the variable for a flag, and would ignore it without a word.
        if backend and mentions(VLLM / "engine/arg_utils.py", '"--attention-backend"'):
            os.environ.pop(BACKEND_VARIABLE, None)
            arguments = [*arguments, f"--attention-backend={backend}"]
        elif backend:
            os.environ[BACKEND_VARIABLE] = backend
    vllm = str(Path(sys.prefix, "bin/vllm"))
    os.execv(vllm, [vllm, "serve", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
