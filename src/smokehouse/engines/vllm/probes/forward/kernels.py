"""vLLM's own attention kernels, each called by itself."""

from __future__ import annotations

import functools
import inspect
from dataclasses import replace
from typing import Any

from smokehouse.engines.vllm.probes.forward.worker import check_library, loaded_libraries
from smokehouse.engines.vllm.probes.installed_vllm import layout, libraries, module, not_found
from smokehouse.probes.forward.cases import (
    DECODE,
    HEADS,
    KV_HEADS,
    Batch,
    batch,
    judge,
    starts,
    tensor,
)
from smokehouse.probes.installed import load_library, require
from smokehouse.probes.outcome import Account, CannotTell, Learned, Mismatch
from smokehouse.run.protocol import Known

# What vLLM passes for plain causal attention, by the names in the ops' schemas.
_PLAIN = {
    "is_causal": True,
    "window_size_left": -1,
    "window_size_right": -1,
    "p_dropout": 0.0,
    "zero_tensors": False,
    "return_softmax": False,
    "is_rotary_interleaved": True,
    "num_splits": 0,
    "sm_margin": 0,
    "cp_world_size": 1,
    "cp_rank": 0,
}
_TRITON_PAGE = 16
_CPU_PAGE = 128


def _arguments(batch: Batch, dtype: str, device: str) -> dict[str, Any]:
    return {
        **{name: tensor(getattr(batch, name), dtype, device) for name in "qkv"},
        "cu_seqlens_q": tensor(starts(batch.q_lengths), "int32", device),
        "cu_seqlens_k": tensor(starts(batch.kv_lengths), "int32", device),
        "max_seqlen_q": max(batch.q_lengths),
        "max_seqlen_k": max(batch.kv_lengths),
        "softmax_scale": batch.scale,
    }


def by_schema(op: Any, batch: Batch, dtype: str, device: str, cap: float = 0.0) -> Any:
    """The op itself, with none of vLLM's Python. Its schema differs from release to release."""
    given = {**_PLAIN, **_arguments(batch, dtype, device), "softcap": cap}
    arguments = []
    for parameter in op.default._schema.arguments:
        if parameter.name not in given and not str(parameter.type).startswith("Optional"):
            raise CannotTell(f"the op takes `{parameter.name}`, which this probe does not know.")
        arguments.append(given.get(parameter.name))
    return op(*arguments)[0]


def _by_interface(version: int, batch: Batch, dtype: str, device: str) -> Any:
    """From version 4 on it is Python that compiles at its first call, and has no op."""
    attend = module("flash-attention").flash_attn_varlen_func
    return attend(**_arguments(batch, dtype, device), causal=True, fa_version=version)


def load_op(role: str) -> Any:
    if not (own := libraries(role)):
        raise Mismatch(f"the vLLM wheel has no library for {role}.", "pin a wheel of a full build.")
    for file, path in own.items():
        load_library("vllm", file, path)
    ops = require("torch").ops
    for qualified in layout()["ops"][role]:
        namespace, name = qualified.split("::")
        if op := getattr(getattr(ops, namespace), name, None):
            return op
    raise not_found(f"op for {role}")


def declines_soft_cap(error: Exception, dtype: str, known: Known) -> bool:
    """Whether the op raises this very error when it is given a cap, and works without one."""
    role = f"flash-attention-{known.flash_attention}"
    if role not in layout()["ops"]:
        return False
    errors = []
    for cap in (2.0, 0.0):  # A card that has crashed fails the second call too.
        try:
            by_schema(load_op(role), batch(DECODE), dtype, "cuda", cap).cpu()
        except Exception as raised:  # noqa: BLE001 - whatever the op raises
            errors.append((cap, repr(raised)))
    return errors == [(2.0, repr(error))]


def flash_attn(known: Known) -> Account:
    """The FlashAttention that vLLM takes on this card, on ragged sequences."""
    version = known.flash_attention or 2
    role = f"flash-attention-{version}"
    if role in layout()["ops"]:
        attend = functools.partial(by_schema, load_op(role))
    else:
        attend = functools.partial(_by_interface, version)
    return judge(f"FlashAttention {version}", attend, known)


def by_triton(batch: Batch, dtype: str, device: str) -> Any:
    cache = batch.paged(_TRITON_PAGE)
    q = tensor(batch.q, dtype, device)
    output = q.new_full(q.shape, float("nan"))
    ones = tensor([[1.0] * KV_HEADS] * len(batch.q_lengths), "float32", device)
    module("triton-kernel").unified_attention(
        q=q,
        k=tensor(cache.k, dtype, device),
        v=tensor(cache.v, dtype, device),
        out=output,
        cu_seqlens_q=tensor(starts(batch.q_lengths), "int32", device),
        max_seqlen_q=max(batch.q_lengths),
        seqused_k=tensor(batch.kv_lengths, "int32", device),
        max_seqlen_k=max(batch.kv_lengths),
        softmax_scale=batch.scale,
        causal=True,
        window_size=(-1, -1),
        block_table=tensor(cache.table, "int32", device),
        softcap=0.0,
        q_descale=None,
        k_descale=ones,
        v_descale=ones,
    )
    return output


def triton(known: Known) -> Account:
    """vLLM's Triton attention kernel, on a paged cache."""
    return judge("Triton's attention", by_triton, known)


def _call(function: Any, **known: Any) -> Any:
    """With those of the arguments that this release takes."""
    taken = inspect.signature(function).parameters
    return function(**{name: value for name, value in known.items() if name in taken})


def _on_cpu(batch: Batch, dtype: str, device: str) -> Any:
    ops = module("op-wrappers")
    if not hasattr(ops, "cpu_attention_with_kv_cache"):
        raise CannotTell("this vLLM's CPU attention is older than the probe knows.")
    cache, head_size = batch.paged(_CPU_PAGE), batch.q.shape[-1]
    q, k, v = (tensor(each, dtype, device) for each in (batch.q, batch.k, batch.v))
    backend = module("cpu", "backends")
    isa = _call(backend._get_attn_isa, dtype=q.dtype, block_size=_CPU_PAGE, head_size=head_size)
    keys, values = q.new_zeros((2, len(cache.k), KV_HEADS, _CPU_PAGE, head_size))
    ops.cpu_attn_reshape_and_cache(k, v, keys, values, tensor(cache.slots, "int64", device), isa)
    sequences = {
        "query_start_loc": tensor(starts(batch.q_lengths), "int32", device),
        "seq_lens": tensor(batch.kv_lengths, "int32", device),
        "causal": True,
    }
    schedule = ops.cpu_attn_get_scheduler_metadata(
        num_reqs=len(batch.q_lengths),
        num_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim=head_size,
        dtype=q.dtype,
        sliding_window_size=-1,
        isa=isa,
        enable_kv_split=True,
        **sequences,
    )
    output = q.new_full(q.shape, float("nan"))
    window = inspect.signature(ops.cpu_attention_with_kv_cache).parameters["sliding_window"]
    ops.cpu_attention_with_kv_cache(
        query=q,
        key_cache=keys,
        value_cache=values,
        output=output,
        scale=batch.scale,
        alibi_slopes=None,
        sliding_window=(-1, -1) if "tuple" in str(window.annotation) else -1,
        block_table=tensor(cache.table, "int32", device),
        softcap=0.0,
        scheduler_metadata=schedule,
        s_aux=None,
        **sequences,
    )
    return output


def cpu(known: Known) -> Account:
    """vLLM's CPU attention, on a paged cache, from the library that vLLM picks for this CPU."""
    judged = judge("vLLM's CPU attention", _on_cpu, known)
    library = check_library(loaded_libraries(), known.target)
    return replace(
        judged, text=f"{judged.text} It ran from {library}.", learned=Learned(cpu_library=library)
    )
