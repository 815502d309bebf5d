"""FlashInfer's prefill and decode wrappers, on a paged cache."""

from __future__ import annotations

from typing import Any

from smokehouse.probes.installed import require
from smokehouse.run.protocol import Known

from .cases import HEADS, KV_HEADS, Batch, judge, starts, tensor

_PAGE_SIZE = 16
_WORKSPACE_BYTES = 2**27


def attend(batch: Batch, dtype: str, device: str) -> Any:
    torch, flashinfer = require("torch"), require("flashinfer")
    cache = batch.paged(_PAGE_SIZE)
    in_last_page = [(length - 1) % _PAGE_SIZE + 1 for length in batch.kv_lengths]
    pages = [
        tensor(each, "int32", device) for each in (starts(cache.counts), cache.order, in_last_page)
    ]
    shape = (HEADS, KV_HEADS, batch.q.shape[-1], _PAGE_SIZE)
    options = dict.fromkeys(("q_data_type", "kv_data_type"), getattr(torch, dtype))
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    if max(batch.q_lengths) > 1:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        queries = tensor(starts(batch.q_lengths), "int32", device)
        wrapper.plan(queries, *pages, *shape, causal=True, sm_scale=batch.scale, **options)
    else:  # vLLM always decodes on the tensor cores.
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True
        )
        wrapper.plan(*pages, *shape, sm_scale=batch.scale, **options)
    q, k, v = (tensor(each, dtype, device) for each in (batch.q, cache.k, cache.v))
    return wrapper.run(q, (k, v))


def run(known: Known) -> str:
    return judge("FlashInfer", attend, known)
