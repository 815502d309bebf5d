"""What the stack would compile at run time builds here, with no GPU."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from smokehouse.portable.machine import has_nvcc
from smokehouse.portable.wording import first_errors
from smokehouse.probes.installed import first_module, require
from smokehouse.probes.outcome import Account, CannotTell, Learned, Mismatch, doing, per_target
from smokehouse.run.protocol import Known

_SOURCE = """
#include <Python.h>
#include <string>
extern "C" int answer() { return std::stoi("42"); }
"""
_FIX = (
    "build the image again with no step that removes a compiler, a header or a link in CUDA_HOME."
)


def _build(purpose: str, command: list[str]) -> None:
    doing(purpose)
    if not shutil.which(command[0]):
        raise Mismatch(f"{command[0]} is missing, and vLLM compiles kernels at run time.", _FIX)
    done = subprocess.run(command, capture_output=True, errors="replace")
    if done.returncode:
        raise Mismatch(f"{purpose} fails: {first_errors(done.stdout + done.stderr)}", _FIX)


def toolchain(known: Known) -> Account:
    """The compilers that every target shares: C++ against Python's headers, and nvcc's link."""
    try:
        return Account(_try_compilers(known), Learned(has_compilers=True))
    except Mismatch as failure:
        if known.on_host:
            raise CannotTell(
                f"needs this machine's compilers and Python headers: {failure}"
            ) from None
        raise


def _try_compilers(known: Known) -> str:
    folder = Path(tempfile.mkdtemp())
    source, library = folder / "probe.cpp", folder / "probe.so"
    source.write_text(_SOURCE, encoding="utf-8")
    compiler = os.environ.get("CXX", "g++")
    command = [compiler, "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", str(source)]
    _build("compiling against Python's headers", [*command, "-o", str(library)])
    if ctypes.CDLL(str(library)).answer() != 42:
        raise Mismatch(f"{compiler} builds a library that gives a wrong answer.", _FIX)
    if not known.has_toolkit:
        return f"{compiler} builds a library against Python's headers. The stack has no nvcc."
    home = os.environ.get("CUDA_HOME", "")
    _build("running nvcc", [f"{home}/bin/nvcc", "--version"])
    links = [f"-L{home}/lib64", f"-L{home}/lib64/stubs", "-lcudart", "-lcuda"]
    _build("linking CUDA's libraries", [*command, *links, "-o", str(folder / "cuda.so")])
    return f"{compiler} builds a library against Python's headers, and links CUDA_HOME's libraries."


def _module_to_build(attends: bool) -> tuple[str, Any]:
    torch = require("torch")
    part = "attention" if attends else "sampling"
    jit = first_module(f"flashinfer.jit.{part}", package="flashinfer")
    generate = getattr(jit, "gen_batch_decode_module" if attends else "gen_sampling_module", None)
    if not generate:
        raise CannotTell("this FlashInfer has no way to build one module ahead of its first call.")
    if not attends:
        return "sampling", generate()
    half = torch.float16
    return "decode", generate(half, half, half, torch.int32, 128, 128, 0, False, False)


def flashinfer_module(known: Known) -> str:
    """FlashInfer compiles, links and loads a module for the target, as at its first call."""
    per_target()
    target = known.target
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "{}.{}".format(*divmod(known.capability, 10))
    kind, module = _module_to_build("flashinfer" in (known.backend, *known.promised))
    is_prebuilt = module.is_aot
    if not is_prebuilt:
        if not has_nvcc():
            fix = "add `toolkit: true` or flashinfer-jit-cache, or choose another backend."
            raise Mismatch(f"FlashInfer must compile on {target}, and the image has no nvcc.", fix)
        for tool in ("ninja", os.environ.get("CXX", "c++")):
            if not shutil.which(tool):
                fix = "build the image again with no step that removes g++ or ninja."
                raise Mismatch(f"FlashInfer must compile on {target}, and {tool} is missing.", fix)
    doing(f"building FlashInfer's {kind} module for {target}")
    try:
        module.build_and_load()
    except Exception as error:
        fix = "pin nvcc and the CUDA runtime to one release, and keep the links in CUDA_HOME."
        raise Mismatch(f"FlashInfer's {kind} module does not build for {target}.", fix) from error
    how = "comes prebuilt" if is_prebuilt else "compiles, links"
    return f"FlashInfer's {kind} module {how} and loads for {target}."
