"""The attention kernels that come in wheels of their own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from smokehouse.probes.forward.cases import HEADS, KV_HEADS, Batch, judge, starts, tensor
from smokehouse.probes.installed import require
from smokehouse.run.protocol import Account, Known

_PAGE_SIZE = 16
_WORKSPACE_BYTES = 2**27


def _by_flashinfer(batch: Batch, dtype: str, device: str) -> Any:
    torch, library = require("torch"), require("flashinfer")
    cache = batch.paged(_PAGE_SIZE)
    in_last_page = [(length - 1) % _PAGE_SIZE + 1 for length in batch.kv_lengths]
    tables = (starts(cache.counts), cache.order, in_last_page)
    pages = [tensor(each, "int32", device) for each in tables]
    shape = (HEADS, KV_HEADS, batch.q.shape[-1], _PAGE_SIZE)
    options = dict.fromkeys(("q_data_type", "kv_data_type"), getattr(torch, dtype))
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    if max(batch.q_lengths) > 1:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        queries = tensor(starts(batch.q_lengths), "int32", device)
        wrapper.plan(queries, *pages, *shape, causal=True, sm_scale=batch.scale, **options)
    else:  # vLLM always decodes on the tensor cores.
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True
        )
        wrapper.plan(*pages, *shape, sm_scale=batch.scale, **options)
    q, k, v = (tensor(each, dtype, device) for each in (batch.q, cache.k, cache.v))
    return wrapper.run(q, (k, v))


def flashinfer(known: Known) -> Account:
    """FlashInfer's prefill and decode wrappers, on a paged cache."""
    return judge("FlashInfer", _by_flashinfer, known)


def _by_xformers(batch: Batch, dtype: str, device: str) -> Any:
    ops = require("xformers.ops")
    q, k, v = (tensor(each, dtype, device) for each in (batch.q, batch.k, batch.v))
    grouped = (1, -1, KV_HEADS, HEADS // KV_HEADS, q.shape[-1])
    k, v = (each[None, :, :, None].expand(grouped) for each in (k, v))
    mask = ops.fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(batch.q_lengths)
    output = ops.memory_efficient_attention_forward(
        q.view(grouped), k, v, attn_bias=mask, p=0.0, scale=batch.scale
    )
    return output.reshape(q.shape)


def xformers(known: Known) -> Account:
    """xformers with a block-diagonal causal mask and grouped heads."""
    known = replace(known, dtypes=(*known.dtypes, "float32"))
    return judge("xformers", _by_xformers, known, phases=["prefill"])
