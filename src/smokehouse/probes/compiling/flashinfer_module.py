"""FlashInfer compiles, links and loads a module for the target, as it would at its first call."""

from __future__ import annotations

import os
import shutil
from typing import Any

from ..installed import first_module, require
from ..machine import has_nvcc
from ..outcome import Failed, NotRun, doing, first_errors, per_target

PACKAGE = "flashinfer"


def _module_to_build(attends: bool) -> tuple[str, Any]:
    torch = require("torch", "torch")
    jit = first_module(
        "flashinfer.jit.attention" if attends else "flashinfer.jit.sampling", package=PACKAGE
    )
    generate = getattr(jit, "gen_batch_decode_module" if attends else "gen_sampling_module", None)
    if not generate:
        raise NotRun("this FlashInfer has no way to build one module ahead of its first call.")
    if not attends:
        return "sampling", generate()
    half = torch.float16
    return "decode", generate(half, half, half, torch.int32, 128, 128, 0, False, False)


def run(expect: dict[str, Any]) -> str:
    per_target()
    target = expect["target"]
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "{}.{}".format(*divmod(expect["capability"], 10))
    kind, module = _module_to_build("flashinfer" in (expect["backend"], *expect["promised"]))
    is_prebuilt = module.is_aot
    if not is_prebuilt:
        if not has_nvcc():
            fix = "add `toolkit: true` or flashinfer-jit-cache, or choose another backend."
            raise Failed(f"FlashInfer must compile on {target}, and the image has no nvcc.", fix)
        for tool in ("ninja", os.environ.get("CXX", "c++")):
            if not shutil.which(tool):
                fix = "build the image again with no step that removes g++ or ninja."
                raise Failed(f"FlashInfer must compile on {target}, and {tool} is missing.", fix)
    doing(f"building FlashInfer's {kind} module for {target}")
    try:
        module.build_and_load()
    except Exception as error:
        raise Failed(
            f"FlashInfer's {kind} module does not build for {target}: {first_errors(str(error))}",
            "pin nvcc and the CUDA runtime to one release, and keep the links in CUDA_HOME.",
        ) from error
    how = "comes prebuilt" if is_prebuilt else "compiles, links"
    return f"FlashInfer's {kind} module {how} and loads for {target}."
