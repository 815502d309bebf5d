"""FlashAttention 2 and 3, as vLLM builds them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ....virtual_gpu.compute.answering import Unanswered, reference
from ....virtual_gpu.compute.attention import Form, attend, attend_ragged, from_rows, from_table
from ....virtual_gpu.compute.views import clear, stays_zero, write

_OF_THE_SCHEDULE = "out num_splits pack_gqa sm_margin scheduler_metadata max_seqlen_k"


@reference("_vllm_fa3_C::fwd", ignores=f"{_OF_THE_SCHEDULE} is_rotary_interleaved")
def third(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    page_table: Tensor | None,
    max_seqlen_q: int | None,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    results: list[Any],
    q_v: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    alibi_slopes: Tensor | None = None,
) -> None:
    if cu_seqlens_q is None or cp_world_size > 1:
        raise Unanswered("no reference takes a dense batch, or a context that cards share")
    key_lengths = (
        cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
    )
    if key_lengths is None:
        raise Unanswered("no reference takes keys without their lengths")
    lengths = list(zip(cu_seqlens_q.diff().tolist(), key_lengths.tolist()))
    if any(queries > (max_seqlen_q or math.inf) for queries, _ in lengths):
        raise Unanswered("a sequence is longer than `max_seqlen_q`, so its tiles decide the result")
    gather = from_rows(k, v, cu_seqlens_k) if page_table is None else from_table(k, v, page_table)
    form = Form(
        softmax_scale, window_size_left, 0 if is_causal else window_size_right, softcap, sinks=s_aux
    )
    is_quantized = q.element_size() == 1

    def descaled(values: Tensor, scales: Tensor | None, sequences: Tensor) -> Tensor:
        if scales is None or not is_quantized:
            return values
        by_head = scales[sequences].repeat_interleave(values.shape[2] // scales.shape[1], 1)
        return values.float() * by_head[:, None, :, None]

    def attend_some(queries: Tensor, keys: Tensor, values: Tensor, sequences: Tensor) -> Any:
        queries = descaled(queries, q_descale, sequences)
        keys, values = descaled(keys, k_descale, sequences), descaled(values, v_descale, sequences)
        if q_v is not None:  # A second part of each query is multiplied with the values.
            keys = torch.cat([keys, values], -1)
        slopes = (
            alibi_slopes[sequences]
            if alibi_slopes is not None and alibi_slopes.dim() > 1
            else alibi_slopes
        )
        return attend(queries, keys, values, form._replace(slopes=slopes))

    q = q if q_v is None else torch.cat([q, q_v], -1)
    sums = (
        results[1].reshape(q.shape[1], -1).T
        if results[1].numel() == q.shape[0] * q.shape[1]
        else None
    )
    attend_ragged(q, cu_seqlens_q, lengths, gather, attend_some, results[0], sums)


@reference("_vllm_fa2_C::varlen_fwd", "vllm_flash_attn_c::varlen_fwd", ignores=_OF_THE_SCHEDULE)
def second(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    results: list[Any],
) -> None:
    sequences = (cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, max_seqlen_q)
    form = (softmax_scale, is_causal, window_size_left, window_size_right, softcap)
    third(q, k, v, *sequences, *form, results, alibi_slopes=alibi_slopes)


@reference("_vllm_fa3_C::get_scheduler_metadata", ignores="*")
def schedule() -> None:
    """Only the kernel itself reads what this makes."""


@reference("_C::merge_attn_states")
def merge(
    output: Tensor,
    output_lse: Tensor | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: int | None = None,
) -> None:
    """Of attention to two parts of the keys. FlashAttention 2 marks an empty part with infinity."""
    if stays_zero(prefix_output, suffix_output):
        return clear(output)
    sums = torch.stack([prefix_lse, suffix_lse])
    sums.masked_fill_(sums == math.inf, -math.inf)
    if prefill_tokens_with_context is not None:
        sums[0, :, prefill_tokens_with_context:] = -math.inf
    shares = sums.softmax(0).nan_to_num().transpose(1, 2)[..., None]
    parts = torch.stack([prefix_output, suffix_output]).masked_fill(shares == 0, 0)
    return write([output, output_lse], [(shares * parts).sum(0), sums.logsumexp(0)])
