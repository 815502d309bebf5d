"""Writes to the paged KV cache, and reads from it."""

from __future__ import annotations

import torch
from torch import Tensor

from ....virtual_gpu.compute.answering import Unanswered, reference, require_within
from ....virtual_gpu.compute.views import stays_zero

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _store(cache: Tensor, values: Tensor, slots: Tensor, kind: str, scale: Tensor) -> None:
    """The cache is pages by tokens by the rest. A negative slot is that of a padding token."""
    is_real = slots >= 0
    values, slots = values[: len(slots)][is_real], slots[is_real]
    require_within(slots, cache.shape[0] * cache.shape[1], "the slot")
    if dtype := _FP8.get(kind):
        most = torch.finfo(dtype).max
        scaled = values.float() / (scale.reshape(-1, 1) if scale.numel() > 1 else scale)
        cache, values = (
            cache.view(torch.uint8),
            scaled.clamp(-most, most).to(dtype).view(torch.uint8),
        )
    elif values.dtype != cache.dtype:
        raise Unanswered(f"no reference writes a cache in {kind}")
    places = slots // cache.shape[1], slots % cache.shape[1]
    if not (stays_zero(values) and stays_zero(cache[places])):  # Written zeros would take memory.
        cache[places] = values


@reference("_C_cache_ops::reshape_and_cache_flash")
def store_keys_and_values(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    _store(key_cache, key, slot_mapping, kv_cache_dtype, k_scale)
    _store(value_cache, value, slot_mapping, kv_cache_dtype, v_scale)


@reference("_C_cache_ops::concat_and_cache_mla")
def store_latents(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
) -> None:
    _store(kv_cache, torch.cat([kv_c, k_pe], -1), slot_mapping, kv_cache_dtype, scale)


@reference("_C_cache_ops::cp_gather_cache", ignores="batch_size")
@reference(
    "_C_cache_ops::gather_and_maybe_dequant_cache", ignores="batch_size token_to_seq num_tokens"
)
def gather_latents(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    seq_starts: Tensor | None,
    kv_cache_dtype: str = "auto",
    scale: Tensor | None = None,
) -> None:
    page_size = src_cache.shape[1]
    for sequence, (start, end) in enumerate(zip(cu_seq_lens.tolist(), cu_seq_lens[1:].tolist())):
        tokens = torch.arange(end - start) + (0 if seq_starts is None else seq_starts[sequence])
        require_within(tokens // page_size, block_table.shape[1], "the entry of its page table")
        pages = block_table[sequence, tokens // page_size].long()
        require_within(pages, len(src_cache), "the page")
        latents = src_cache.view(torch.uint8)[pages, tokens % page_size]
        if dtype := _FP8.get(kv_cache_dtype):
            latents = (latents.view(dtype).float() * scale).to(dst.dtype)
        dst.view(torch.uint8)[start:end] = latents.view(torch.uint8)
