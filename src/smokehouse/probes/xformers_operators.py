"""xformers' compiled operators are there. On its own it only warns, and fails at the first call."""

from __future__ import annotations

import json

from smokehouse.probes import installed
from smokehouse.probes.outcome import Mismatch
from smokehouse.run.protocol import Known

PACKAGE = "xformers"
_FULL_BUILD = "pin an xformers wheel that was built with CUDA for this torch."


def _build_note(torch_version: str) -> str:
    record = installed.files_of(PACKAGE).get("xformers/cpp_lib.json")
    if not (record and record.is_file()):
        return ""
    built_for = json.loads(record.read_text(encoding="utf-8"))["version"]["torch"]
    return f" Its build record says torch {built_for}; the image has {torch_version}."


def run(_: Known) -> str:
    torch = installed.require("torch")
    own = installed.libraries_of(PACKAGE)
    libraries = {file: path for file, path in own.items() if file.startswith("xformers/_C.")}
    if not libraries:
        raise Mismatch("the xformers wheel has no compiled operators (_C).", _FULL_BUILD)
    try:
        for file, path in libraries.items():
            installed.load_library(PACKAGE, file, path)
        if swallowed := installed.require("xformers._cpp_lib")._cpp_library_load_exception:
            raise Mismatch("its library does not load.") from swallowed
    except Mismatch as failure:
        note = _build_note(torch.__version__)
        message = f"xformers has no operators: {failure}{note}"
        raise Mismatch(message, failure.account.fix) from failure
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("xformers::")]
    compiled = list(filter(installed.has_cuda_kernel, names))
    if not compiled:
        raise Mismatch("xformers loads, but registers no CUDA operator.", _FULL_BUILD)
    attention = installed.require("xformers.ops").fmha.cutlass.FwOp
    if not attention.is_available():
        raise Mismatch(f"xformers lacks its attention operator {attention.NAME}.", _FULL_BUILD)
    return f"{len(compiled)} operators have CUDA kernels, and {attention.NAME} is available."
