"""xformers' compiled operators are there. On its own it only warns, and fails at the first call."""

from __future__ import annotations

import json

from smokehouse.probes.installed import (
    files_of,
    has_cuda_kernel,
    libraries_of,
    load_library,
    require,
)
from smokehouse.probes.outcome import Mismatch
from smokehouse.run.protocol import Known

PACKAGE = "xformers"
_FULL_BUILD = "pin an xformers wheel that was built with CUDA for this torch."


def _build_note(torch_version: str) -> str:
    record = files_of(PACKAGE).get("xformers/cpp_lib.json")
    if not (record and record.is_file()):
        return ""
    built_for = json.loads(record.read_text(encoding="utf-8"))["version"]["torch"]
    return f" Its build record says torch {built_for}; the image has {torch_version}."


def run(_: Known) -> str:
    torch = require("torch")
    libraries = {f: p for f, p in libraries_of(PACKAGE).items() if f.startswith("xformers/_C.")}
    if not libraries:
        raise Mismatch("the xformers wheel has no compiled operators (_C).", _FULL_BUILD)
    try:
        for file, path in libraries.items():
            load_library(PACKAGE, file, path)
        if swallowed := require("xformers._cpp_lib")._cpp_library_load_exception:
            raise Mismatch("its library does not load.") from swallowed
    except Mismatch as failure:
        note = _build_note(torch.__version__)
        raise Mismatch(
            f"xformers has no operators: {failure}{note}", failure.account.fix
        ) from failure
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("xformers::")]
    compiled = list(filter(has_cuda_kernel, names))
    if not compiled:
        raise Mismatch("xformers loads, but registers no CUDA operator.", _FULL_BUILD)
    attention = require("xformers.ops").fmha.cutlass.FwOp
    if not attention.is_available():
        raise Mismatch(f"xformers lacks its attention operator {attention.NAME}.", _FULL_BUILD)
    return f"{len(compiled)} operators have CUDA kernels, and {attention.NAME} is available."
