"""FlashInfer compiles, links and loads a module for the target, as it would at its first call."""

from __future__ import annotations

import os
import shutil
from typing import Any

from smokehouse.portable.machine import has_nvcc
from smokehouse.probes.installed import first_module, require
from smokehouse.probes.outcome import CannotTell, Mismatch, doing, per_target
from smokehouse.run.protocol import Known

PACKAGE = "flashinfer"


def _module_to_build(attends: bool) -> tuple[str, Any]:
    torch = require("torch")
    jit = first_module(
        "flashinfer.jit.attention" if attends else "flashinfer.jit.sampling", package=PACKAGE
    )
    generate = getattr(jit, "gen_batch_decode_module" if attends else "gen_sampling_module", None)
    if not generate:
        raise CannotTell("this FlashInfer has no way to build one module ahead of its first call.")
    if not attends:
        return "sampling", generate()
    half = torch.float16
    return "decode", generate(half, half, half, torch.int32, 128, 128, 0, False, False)


def run(known: Known) -> str:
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
        raise Mismatch(
            f"FlashInfer's {kind} module does not build for {target}.",
            "pin nvcc and the CUDA runtime to one release, and keep the links in CUDA_HOME.",
        ) from error
    how = "comes prebuilt" if is_prebuilt else "compiles, links"
    return f"FlashInfer's {kind} module {how} and loads for {target}."
