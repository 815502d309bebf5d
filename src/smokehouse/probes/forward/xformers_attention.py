"""xformers with a block-diagonal causal mask and grouped heads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from smokehouse.probes.installed import require
from smokehouse.run.protocol import Known

from .cases import HEADS, KV_HEADS, Batch, judge, tensor


def attend(batch: Batch, dtype: str, device: str) -> Any:
    ops = require("xformers.ops")
    q, k, v = (tensor(each, dtype, device) for each in (batch.q, batch.k, batch.v))
    grouped = (1, -1, KV_HEADS, HEADS // KV_HEADS, q.shape[-1])
    k, v = (each[None, :, :, None].expand(grouped) for each in (k, v))
    mask = ops.fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(batch.q_lengths)
    output = ops.memory_efficient_attention_forward(
        q.view(grouped), k, v, attn_bias=mask, p=0.0, scale=batch.scale
    )
    return output.reshape(q.shape)


def run(known: Known) -> str:
    known = replace(known, dtypes=(*known.dtypes, "float32"))
    return judge("xformers", attend, known, phases=["prefill"])
