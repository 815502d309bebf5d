"""The compile rung: what vLLM would choose and compile on a target, with no GPU."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

from smokehouse.engines.vllm.probes import installed_vllm
from smokehouse.probes.installed import require, sources_mentioning
from smokehouse.probes.outcome import Account, CannotTell, Learned, Mismatch, doing, per_target
from smokehouse.run.protocol import Known

# Most models are like the first. The others are Gemma's, and are limits if they do not fit.
_SHAPES = (("float16", 128), ("float16", 256), ("float32", 256))


def _ask(registry: ModuleType, selecting: ModuleType, wanted: str | None) -> str:
    """For a plain decoder with heads of 128 in float16, which every target has."""
    doing(f"asking vLLM's selector for {wanted or 'its default'}")
    backends = registry.AttentionBackendEnum
    if wanted and wanted not in backends.__members__:
        raise ValueError(f"this vLLM has no backend {wanted}")
    model = {"head_size": 128, "dtype": require("torch").float16}
    model |= {"kv_cache_dtype": "auto", "block_size": None}
    choose = installed_vllm.module("platforms").current_platform.get_attn_backend_cls
    if "attn_selector_config" in inspect.signature(choose).parameters:
        model = {"attn_selector_config": selecting.AttentionSelectorConfig(**model)}
    else:
        model |= {"use_mla": False, "has_sink": False, "use_sparse": False}
    path = choose(backends[wanted] if wanted else None, **model)
    return str(next((each.name for each in backends if each.value == path), path))


def _samples_with_flashinfer(registry: ModuleType, selecting: ModuleType) -> bool:
    """vLLM's own test needs a card. It comes to this: switched on, and fit for the capability."""
    variable = installed_vllm.layout()["variables"]["flashinfer-sampler"]
    if not getattr(installed_vllm.module("settings"), variable, False):
        return False
    if os.environ.get(variable):
        return True  # Asked for by name, vLLM does not fall back.
    helpers = installed_vllm.module("flashinfer-helpers")
    with contextlib.suppress(ValueError):
        return bool(_ask(registry, selecting, "FLASHINFER") and helpers.has_flashinfer())
    return False


def selector(known: Known) -> Account:
    """vLLM's own selector names a backend for the target, and accepts each promised one."""
    per_target()
    target = known.target
    installed_vllm.simulate(known.capability)
    registry, selecting = map(installed_vllm.optional_module, ("backend-registry", "selector"))
    if not (registry and selecting and hasattr(registry, "AttentionBackendEnum")):
        raise CannotTell(
            "this vLLM's selector cannot be asked without a model: it is older than 0.11.1, or "
            "not where layout.toml says."
        )
    imposed = installed_vllm.imposed_backend(known)
    promised = {name: installed_vllm.spelling_of(name) for name in known.promised}
    answers = {}
    for wanted in dict.fromkeys([imposed, *promised.values()]):
        try:
            spelling = wanted and wanted.upper().removesuffix("_VLLM_V1")
            answers[wanted] = _ask(registry, selecting, spelling)
        except ValueError as refusal:
            reason = re.sub(r"(?s).*Reasons?: ", "", str(refusal)).rstrip(".")
            what = f"the backend {wanted}" if wanted else "every backend"
            fix = f"take {target} out of that promise or out of `targets`, or pin another vLLM."
            raise Mismatch(f"vLLM refuses {what} on {target}: {reason}.", fix) from None
    backend = installed_vllm.our_name(answers[imposed])
    learned = Learned(backend, is_selected=True)
    detail = f"{'the image imposes' if imposed else 'vLLM takes'} {backend}"
    others = [name for name in promised if name != backend]
    detail += f"; vLLM accepts {' and '.join(others)}" if others else ""
    if "flash-attn" in (backend, *promised):
        version = installed_vllm.module("flash-attention-helpers").get_flash_attn_version()
        learned = replace(learned, flash_attention=version)
        if not version:
            fix = "pin a vLLM whose FlashAttention supports it, or choose another backend."
            raise Mismatch(f"vLLM has no version of FlashAttention for {target}.", fix)
        detail += f", with FlashAttention {version}"
    if _samples_with_flashinfer(registry, selecting):
        learned = replace(learned, also_uses=("flashinfer-sampler",))
        detail += "; it samples with FlashInfer"
    return Account(f"{detail}.", learned)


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


def triton_kernel(known: Known) -> Account:
    """vLLM's Triton attention kernel compiles for the target, and fits its shared memory."""
    per_target()
    target, available = known.target, known.shared_memory
    attends = "triton" in (known.backend, *known.promised)
    installed_vllm.simulate(known.capability)
    if not installed_vllm.optional_module("triton-kernel"):
        if installed_vllm.sources_of("triton", "backends") or any(
            sources_mentioning("vllm", "kernel_unified_attention")
        ):
            raise installed_vllm.not_found("Triton attention kernel")
        if attends:
            raise Mismatch("this vLLM has no Triton attention kernel.", "choose another backend.")
        return Account("this vLLM has no Triton attention kernel, and the cell needs none.")
    # These need NumPy, which a stack without the kernel may lack.
    from smokehouse.engines.vllm.probes.forward import kernels as attention
    from smokehouse.probes.forward import cases

    _build_launcher()
    kernels = _compile_only(known.capability)
    needs = {}
    for dtype, head_size in _SHAPES if attends else _SHAPES[:1]:
        doing(f"compiling Triton's attention for {target}, in {dtype} with heads of {head_size}")
        kernels.clear()
        try:
            for lengths in (cases.PREFILL, cases.DECODE):
                attention.by_triton(cases.batch(lengths, head_size), dtype, "cpu")
            needs[dtype, head_size] = max(kernel.metadata.shared for kernel in kernels)
        except Exception as error:
            fix = f"pin a Triton that supports {target}, or take it out of `targets`."
            raise Mismatch(f"Triton's attention does not compile for {target}.", fix) from error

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
