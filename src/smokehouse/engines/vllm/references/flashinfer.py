"""FlashInfer's attention, norms and sampler.

They are no operators of torch. FlashInfer makes a namespace of entry points for each module that it
compiles, and the references go around those.
"""

from __future__ import annotations

import errno
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....virtual_gpu.compute.answering import Reference, Unanswered, host_generator, require_within
from ....virtual_gpu.compute.attention import (
    Form,
    Gather,
    attend,
    attend_ragged,
    from_pages,
    from_rows,
    from_table,
)
from ....virtual_gpu.compute.views import clear, is_thrown_away
from .layers import add_and_rms_norm, rms_norm

_NON_CAUSAL, _CAUSAL = 0, 1
_HEADS_FIRST = 1  # the layout HND
# Its plan divides the work. The others are for other backends, or for rotations of its own.
_IGNORED = """
    float_workspace_buffer int_workspace_buffer plan_info_vec enable_pdl workspace_size
    maybe_alibi_slopes rope_scale rope_theta num_qo_heads num_kv_heads block_tables kv_lens_buffer
    page_size max_q_len max_kv_len batch_size cum_seq_lens_q cum_seq_lens_kv
    multi_ctas_kv_counter_buffer
""".split()  # noqa: SIM905


class _Attention:
    """One compiled module. It has a window and a cap only if it was compiled with them."""

    def __init__(self, backend: str, *settings: Any) -> None:
        encodes_positions, self._has_window, self._has_cap = settings[6:9] or (True, False, False)
        self._is_known = backend in ("fa2", "fa3") and not encodes_positions

    def _form(self, mask_mode: int, window_left: int, cap: float, scale: float) -> Form:
        if not self._is_known or mask_mode not in (_NON_CAUSAL, _CAUSAL):
            raise Unanswered("no reference takes this backend, mask or encoding of positions")
        left, right = window_left if self._has_window else -1, 0 if mask_mode == _CAUSAL else -1
        return Form(scale, left, right, cap if self._has_cap else 0)

    def paged(
        self,
        q: Tensor,
        paged_k_cache: Tensor,
        paged_v_cache: Tensor,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        o: Tensor,
        maybe_lse: Tensor | None,
        mask_mode: int,
        layout: int,
        window_left: int,
        logits_soft_cap: float,
        sm_scale: float,
    ) -> None:
        k, v = (
            c.transpose(1, 2) if layout == _HEADS_FIRST else c
            for c in (paged_k_cache, paged_v_cache)
        )
        counts = paged_kv_indptr.diff()[: len(paged_kv_last_page_len)]
        lengths = ((counts - 1) * k.shape[1] + paged_kv_last_page_len[: len(counts)]) * (counts > 0)

        def pages_of(sequences: Tensor, count: int) -> Tensor:
            places = paged_kv_indptr[sequences, None].long() + torch.arange(count)
            require_within(places, len(paged_kv_indices), "the entry of its page table")
            return paged_kv_indices[places]

        form = self._form(mask_mode, window_left, logits_soft_cap, sm_scale)
        _attend(q, qo_indptr, lengths, from_pages(k, v, pages_of), form, o, maybe_lse)

    def ragged(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        o: Tensor,
        maybe_lse: Tensor | None,
        mask_mode: int,
        layout: int,
        window_left: int,
        logits_soft_cap: float,
        sm_scale: float,
    ) -> None:
        k, v = (each.transpose(0, 1) if layout == _HEADS_FIRST else each for each in (k, v))
        form = self._form(mask_mode, window_left, logits_soft_cap, sm_scale)
        _attend(q, qo_indptr, kv_indptr.diff(), from_rows(k, v, kv_indptr), form, o, maybe_lse)


def _attend(
    q: Tensor,
    starts: Tensor,
    key_lengths: Tensor,
    gather: Gather,
    form: Form,
    output: Tensor,
    sums: Tensor | None,
    factor: float = 1,
) -> None:
    def attend_some(queries: Tensor, keys: Tensor, values: Tensor, _: Tensor) -> Any:
        mixed, natural = attend(queries, keys, values, form)
        return factor * mixed, natural / math.log(2)

    lengths = list(zip(starts.diff().tolist(), key_lengths.tolist()))
    attend_ragged(q, starts, lengths, gather, attend_some, output, sums)


def _attend_as_tensorrt(
    query: Tensor,
    kv_cache: Any,
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: Any,
    bmm2_scale: Any,
    window_left: int,
    sinks: Tensor | None,
    results: Tensor,
    cum_seq_lens_q: Tensor | None = None,
    q_len_per_req: int | None = None,
    kv_layout: str = "HND",
) -> None:
    """The kernels from TensorRT-LLM, for a prefill or a decode."""
    k, v = kv_cache if isinstance(kv_cache, list) else (kv_cache[:, 0], kv_cache[:, -1])
    k, v = (each.transpose(1, 2) if kv_layout == "HND" else each for each in (k, v))
    starts = cum_seq_lens_q
    if q_len_per_req or starts is None:
        starts = torch.arange(0, len(query) + 1, q_len_per_req or 1)
    form, gather = (
        Form(float(bmm1_scale), window_left, 0, sinks=sinks),
        from_table(k, v, block_tables),
    )
    _attend(query, starts, seq_lens, gather, form, results, None, float(bmm2_scale))


_OF_TENSORRT = Reference(
    _attend_as_tensorrt,
    [*_IGNORED, "workspace_buffer", "max_seq_len", "out", "out_dtype", "backend"],
)


# The sampler. Each limit comes as a tensor with one for each row, or else as one number.


def _by_row(limits: Tensor | None, limit: float, rows: int) -> Tensor:
    return torch.full((rows, 1), limit) if limits is None else limits.reshape(-1, 1)


def _from_the_top(values: Tensor, places: Callable[[Tensor], Tensor]) -> Tensor:
    """Each row's values down to a place. `places` gets the rows sorted."""
    ordered = -torch.from_numpy(np.sort(-values.float().numpy()))  # faster than torch's
    return values >= ordered.gather(1, places(ordered).clamp(max=values.shape[1] - 1))


def _in_top_k(values: Tensor, limits: Tensor | None, limit: int) -> Tensor:
    k = _by_row(limits, limit, len(values)).long()
    return _from_the_top(values, lambda _: torch.where(k > 0, k, values.shape[1]) - 1)


def _in_top_p(probs: Tensor, limits: Tensor | None, limit: float) -> Tensor:
    p = _by_row(limits, limit, len(probs)).float()
    return _from_the_top(probs, lambda ordered: torch.searchsorted(ordered.cumsum(1), p))


def _sample(
    probs: Tensor,
    indices: Tensor | None,
    generator: Any,
    results: Any,
    maybe_top_k_arr: Tensor | None = None,
    top_k_val: int = 0,
    maybe_top_p_arr: Tensor | None = None,
    top_p_val: float = 1,
    seed: Any = None,
    offset: Any = None,
) -> Any:
    if is_thrown_away(probs):
        tokens = torch.zeros(len(probs if indices is None else indices))
        return (tokens, tokens == 0) if isinstance(results, list) else tokens
    weights = probs.float()
    if maybe_top_k_arr is not None or top_k_val:
        weights = weights * _in_top_k(probs, maybe_top_k_arr, top_k_val)
    if maybe_top_p_arr is not None or top_p_val < 1:
        weights = weights * _in_top_p(probs, maybe_top_p_arr, top_p_val)
    sums = (weights if indices is None else weights[indices]).cumsum(1)
    generator = host_generator(generator)
    if seed is not None:
        generator.manual_seed(
            hash(tuple(int(torch.as_tensor(each).sum()) for each in (seed, offset)))
        )
    draws = (1 - torch.rand(len(sums), 1, generator=generator)) * sums[:, -1:]
    tokens = torch.searchsorted(sums, draws).clamp(max=probs.shape[1] - 1)
    return (tokens, sums[:, -1] > 0) if isinstance(results, list) else tokens


def _mask_logits(
    logits: Tensor, maybe_top_k_arr: Tensor | None, top_k_val: int, results: Tensor
) -> Tensor | None:
    if is_thrown_away(logits):
        clear(results)
        return None
    return logits.masked_fill(~_in_top_k(logits, maybe_top_k_arr, top_k_val), -math.inf)


_SAMPLING = ("sampling", "top_k_sampling", "top_p_sampling", "top_k_top_p_sampling")
_SAMPLER = {
    **{
        f"{name}_from_probs": Reference(_sample, ["deterministic", "return_valid"])
        for name in _SAMPLING
    },
    "top_k_mask_logits": Reference(_mask_logits, ["row_states_buffer"]),
}


def _norm(added_to_weight: int) -> Reference:
    """With a residual it works in place."""

    def compute(
        input: Tensor, weight: Tensor, eps: float, results: Any, residual: Tensor | None = None
    ) -> None:
        weight = weight.float() + added_to_weight
        if residual is None:
            rms_norm(results, input, weight, eps)
        else:
            add_and_rms_norm(input, residual, weight, eps)

    return Reference(compute, ["out", "enable_pdl"])


def _answer_for_norms(module: Any) -> None:
    for name in ("rmsnorm", "fused_add_rmsnorm", "gemma_rmsnorm", "gemma_fused_add_rmsnorm"):
        if entry := getattr(module, name, None):
            reference = _norm(name.startswith("gemma"))
            setattr(module, name, reference.around(f"flashinfer::{name}", entry))


def _attention_references(*settings: Any) -> dict[str, Reference]:
    module = _Attention(*settings)
    return {
        "paged_run": Reference(module.paged, _IGNORED),
        "ragged_run": Reference(module.ragged, _IGNORED),
    }


def _answer_for(
    getter: str, references_for: Callable[..., dict[str, Reference]], module: Any
) -> None:
    if not (get := getattr(module, getter, None)):
        return

    @functools.cache
    def get_answered(*settings: Any) -> Any:
        entries = get(*settings)
        for name, reference in references_for(*settings).items():
            if entry := getattr(entries, name, None):
                setattr(entries, name, reference.around(f"flashinfer::{name}", entry))
        return entries

    setattr(module, getter, get_answered)


def _answer_for_tensorrt(module: Any) -> None:
    for name in ("trtllm_batch_context_with_kv_cache", "trtllm_batch_decode_with_kv_cache"):
        if entry := getattr(module, name, None):
            setattr(module, name, _OF_TENSORRT.around(f"flashinfer::{name}", entry))


def _answer_for_prefill(module: Any) -> None:
    _answer_for("get_batch_prefill_module", _attention_references, module)
    _answer_for_tensorrt(module)


def _forbid_downloads(module: Any) -> None:
    """Early releases ignore the variable, try for minutes, and then fail with another error."""

    def refuse(source: str, *_: Any, **__: Any) -> None:
        raise OSError(errno.ENETUNREACH, f"FlashInfer wants {source}")

    if os.environ.get("FLASHINFER_NO_DOWNLOAD"):
        module.download_file = refuse


AFTER_IMPORT = {
    "flashinfer.jit.cubin_loader": _forbid_downloads,
    "flashinfer.prefill": _answer_for_prefill,
    "flashinfer.norm": _answer_for_norms,
    "flashinfer.decode": _answer_for_tensorrt,
    "flashinfer.sampling": functools.partial(_answer_for, "get_sampling_module", lambda: _SAMPLER),
}
