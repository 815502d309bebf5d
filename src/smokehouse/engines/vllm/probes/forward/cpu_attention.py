"""vLLM's CPU attention, on a paged cache, from the library that vLLM picks for this CPU."""

from __future__ import annotations

import inspect
from typing import Any

from smokehouse.engines.vllm.probes.forward.worker import check_library, loaded_libraries
from smokehouse.engines.vllm.probes.installed_vllm import module
from smokehouse.probes.forward.cases import HEADS, KV_HEADS, Batch, judge, starts, tensor
from smokehouse.probes.outcome import Account, CannotTell, Learned
from smokehouse.run.protocol import Known

_PAGE_SIZE = 128


def _call(function: Any, **known: Any) -> Any:
    """With those of the arguments that this release takes."""
    return function(
        **{n: v for n, v in known.items() if n in inspect.signature(function).parameters}
    )


def attend(batch: Batch, dtype: str, device: str) -> Any:
    ops = module("op-wrappers")
    if not hasattr(ops, "cpu_attention_with_kv_cache"):
        raise CannotTell("this vLLM's CPU attention is older than the probe knows.")
    cache, head_size = batch.paged(_PAGE_SIZE), batch.q.shape[-1]
    q, k, v = (tensor(each, dtype, device) for each in (batch.q, batch.k, batch.v))
    backend = module("cpu", "backends")
    isa = _call(backend._get_attn_isa, dtype=q.dtype, block_size=_PAGE_SIZE, head_size=head_size)
    keys, values = q.new_zeros((2, len(cache.k), KV_HEADS, _PAGE_SIZE, head_size))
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


def run(known: Known) -> Account:
    detail = judge("vLLM's CPU attention", attend, known)
    library = check_library(loaded_libraries(), known.target)
    return Account(f"{detail} It ran from {library}.", Learned(cpu_library=library))
