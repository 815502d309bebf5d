"""vLLM's Triton attention kernel, on a paged cache."""

from __future__ import annotations

from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import module
from smokehouse.probes.forward.cases import KV_HEADS, Batch, judge, starts, tensor
from smokehouse.run.protocol import Known

_PAGE_SIZE = 16


def attend(batch: Batch, dtype: str, device: str) -> Any:
    cache = batch.paged(_PAGE_SIZE)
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


def run(known: Known) -> str:
    return judge("Triton's attention", attend, known)
