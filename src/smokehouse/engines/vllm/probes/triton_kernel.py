"""vLLM's Triton attention kernel compiles for the target, and fits its shared memory."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import (
    not_found,
    optional_module,
    simulate,
    sources_of,
)
from smokehouse.probes.installed import require, sources_mentioning
from smokehouse.probes.outcome import Account, Mismatch, doing, per_target
from smokehouse.run.protocol import Known

# Most models are like the first. The others are Gemma's, and are limits if they do not fit.
_SHAPES = (("float16", 128), ("float16", 256), ("float32", 256))


def _compile_only(capability: int) -> list[Any]:
    """Make each launch stop once its kernel is compiled. The kernels gather in the list."""
    triton = require("triton")
    target = require("triton.backends.compiler").GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _device: 0,
        )
    )
    kernels: list[Any] = []
    launch = triton.JITFunction.run

    def compile_kernel(*arguments: Any, **options: Any) -> None:
        kernels.append(launch(*arguments, **{**options, "warmup": True}))

    triton.JITFunction.run = compile_kernel
    return kernels


def _build_launcher() -> None:
    """Triton builds its bridge to the driver with the C compiler, at the first kernel."""
    doing("building Triton's launcher")
    try:
        require("triton.backends.nvidia.driver").CudaUtils()
    except Exception as error:
        fix = "keep gcc and Python's headers in the image."
        raise Mismatch("Triton cannot build its launcher.", fix) from error


def run(known: Known) -> Account:
    per_target()
    target, available = known.target, known.shared_memory
    attends = "triton" in (known.backend, *known.promised)
    simulate(known.capability)
    if not optional_module("triton-kernel"):
        if sources_of("triton", "backends") or any(
            sources_mentioning("vllm", "kernel_unified_attention")
        ):
            raise not_found("Triton attention kernel")
        if attends:
            raise Mismatch("this vLLM has no Triton attention kernel.", "choose another backend.")
        return Account("this vLLM has no Triton attention kernel, and the cell needs none.")
    # These need NumPy, which a stack without the kernel may lack.
    from smokehouse.engines.vllm.probes.forward import triton_attention
    from smokehouse.probes.forward import cases

    _build_launcher()
    kernels = _compile_only(known.capability)
    needs = {}
    for dtype, head_size in _SHAPES if attends else _SHAPES[:1]:
        doing(f"compiling Triton's attention for {target}, in {dtype} with heads of {head_size}")
        kernels.clear()
        try:
            for lengths in (cases.PREFILL, cases.DECODE):
                triton_attention.attend(cases.batch(lengths, head_size), dtype, "cpu")
            needs[dtype, head_size] = max(kernel.metadata.shared for kernel in kernels)
        except Exception as error:
            raise Mismatch(
                f"Triton's attention does not compile for {target}.",
                f"pin a Triton that supports {target}, or take it out of `targets`.",
            ) from error

    def usage(shape: tuple[str, int]) -> str:
        return f"{needs[shape] / 1024:.0f} of {available // 1024} KiB of shared memory"

    too_big = [
        f"Triton's attention in {shape[0]} with heads of {shape[1]} needs {usage(shape)}."
        for shape, need in needs.items()
        if need > available
    ]
    if attends and needs[_SHAPES[0]] > available:
        raise Mismatch(too_big[0], f"choose another backend for {target}.")
    detail = f"Triton's attention compiles for {target}, and takes {usage(_SHAPES[0])}."
    return Account(detail, limit=" ".join(too_big) or None)
