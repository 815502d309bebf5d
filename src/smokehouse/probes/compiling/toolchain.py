"""The compilers that every target shares: C++ against Python's headers, and nvcc's link."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from smokehouse.portable.wording import first_errors
from smokehouse.probes.outcome import Account, CannotTell, Learned, Mismatch, doing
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


def run(known: Known) -> Account:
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
