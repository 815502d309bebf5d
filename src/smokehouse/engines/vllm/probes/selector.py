"""vLLM's own selector names a backend for the target, and accepts each promised one."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from dataclasses import replace
from types import ModuleType

from smokehouse.engines.vllm.probes.installed_vllm import (
    imposed_backend,
    layout,
    module,
    optional_module,
    our_name,
    simulate,
    spelling_of,
)
from smokehouse.probes.installed import require
from smokehouse.probes.outcome import Account, CannotTell, Learned, Mismatch, doing, per_target
from smokehouse.run.protocol import Known


def _ask(registry: ModuleType, selector: ModuleType, wanted: str | None) -> str:
    """For a plain decoder with heads of 128 in float16, which every target has."""
    doing(f"asking vLLM's selector for {wanted or 'its default'}")
    backends = registry.AttentionBackendEnum
    if wanted and wanted not in backends.__members__:
        raise ValueError(f"this vLLM has no backend {wanted}")
    model = {"head_size": 128, "dtype": require("torch").float16}
    model |= {"kv_cache_dtype": "auto", "block_size": None}
    choose = module("platforms").current_platform.get_attn_backend_cls
    if "attn_selector_config" in inspect.signature(choose).parameters:
        model = {"attn_selector_config": selector.AttentionSelectorConfig(**model)}
    else:
        model |= {"use_mla": False, "has_sink": False, "use_sparse": False}
    path = choose(backends[wanted] if wanted else None, **model)
    return str(next((each.name for each in backends if each.value == path), path))


def _samples_with_flashinfer(registry: ModuleType, selector: ModuleType) -> bool:
    """vLLM's own test needs a card. It comes to this: switched on, and fit for the capability."""
    variable = layout()["variables"]["flashinfer-sampler"]
    if not getattr(module("settings"), variable, False):
        return False
    if os.environ.get(variable):
        return True  # Asked for by name, vLLM does not fall back.
    helpers = module("flashinfer-helpers")
    with contextlib.suppress(ValueError):
        return bool(_ask(registry, selector, "FLASHINFER") and helpers.has_flashinfer())
    return False


def run(known: Known) -> Account:
    per_target()
    target = known.target
    simulate(known.capability)
    registry, selector = optional_module("backend-registry"), optional_module("selector")
    if not (registry and selector and hasattr(registry, "AttentionBackendEnum")):
        raise CannotTell(
            "this vLLM's selector cannot be asked without a model: it is older than 0.11.1, or "
            "not where layout.toml says."
        )
    imposed = imposed_backend(known)
    promised = {name: spelling_of(name) for name in known.promised}
    answers = {}
    for wanted in dict.fromkeys([imposed, *promised.values()]):
        try:
            answers[wanted] = _ask(
                registry, selector, wanted and wanted.upper().removesuffix("_VLLM_V1")
            )
        except ValueError as refusal:
            reason = re.sub(r"(?s).*Reasons?: ", "", str(refusal)).rstrip(".")
            what = f"the backend {wanted}" if wanted else "every backend"
            fix = f"take {target} out of that promise or out of `targets`, or pin another vLLM."
            raise Mismatch(f"vLLM refuses {what} on {target}: {reason}.", fix) from None
    backend = our_name(answers[imposed])
    learned = Learned(backend, is_selected=True)
    detail = f"{'the image imposes' if imposed else 'vLLM takes'} {backend}"
    others = [name for name in promised if name != backend]
    detail += f"; vLLM accepts {' and '.join(others)}" if others else ""
    if "flash-attn" in (backend, *promised):
        version = module("flash-attention-helpers").get_flash_attn_version()
        learned = replace(learned, flash_attention=version)
        if not version:
            fix = "pin a vLLM whose FlashAttention supports it, or choose another backend."
            raise Mismatch(f"vLLM has no version of FlashAttention for {target}.", fix)
        detail += f", with FlashAttention {version}"
    if _samples_with_flashinfer(registry, selector):
        learned = replace(learned, also_uses=("flashinfer-sampler",))
        detail += "; it samples with FlashInfer"
    return Account(f"{detail}.", learned)
