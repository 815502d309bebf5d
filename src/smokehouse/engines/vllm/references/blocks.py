"""Products of fp8 matrices that have a scale for each block: DeepGEMM's, and FlashInfer's."""

from __future__ import annotations

import fcntl
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....virtual_gpu import log as card_log
from ....virtual_gpu.compute.answering import Reference, Unanswered, require_within
from ....virtual_gpu.compute.views import clear, stays_zero, write
from .scaled import by_group

Scaled = Sequence[Tensor]  # a matrix and its scales
_BLOCK = 128


def _meaning(codes: Tensor, scales: Tensor) -> Tensor:
    """A scale covers 128 columns, of one row or of 128."""
    if scales.dtype != torch.float32 or codes.dtype != torch.float8_e4m3fn:
        raise Unanswered("no reference takes packed scales, or 4-bit floats")
    if len(scales) != len(codes):
        scales = scales.repeat_interleave(_BLOCK, 0)[: len(codes)]
    return codes.float() * scales.repeat_interleave(_BLOCK, 1)[:, : codes.shape[1]]


def _multiply(a: Scaled, b: Scaled, d: Tensor) -> None:
    if stays_zero(a[0]):
        return clear(d)
    return write(d, _meaning(*a) @ _meaning(*b).T)


def _rows_by_ends(ends: Tensor, alignment: int) -> Iterator[tuple[int, Tensor]]:
    start = 0
    for expert, end in enumerate(ends.tolist()):
        yield expert, torch.arange(start, max(start, end))
        start = -(-end // alignment) * alignment


def _rows_by_owners(owners: Tensor) -> Iterator[tuple[int, Tensor]]:
    for expert in owners[owners >= 0].unique().tolist():
        yield expert, (owners == expert).nonzero().flatten()


def _multiply_by_experts(
    a: Scaled, b: Scaled, d: Tensor, layout: Tensor, alignment: int, use_psum_layout: bool = False
) -> None:
    """The layout has the row at which each expert ends, or else each row's expert."""
    if stays_zero(b[0]):
        return clear(d)
    if use_psum_layout:
        require_within(layout, len(d) + 1, "the row")
    else:
        require_within(layout[layout >= 0], len(b[0]), "the expert")
    groups = _rows_by_ends(layout, alignment) if use_psum_layout else _rows_by_owners(layout)
    inputs = _meaning(*a)
    for expert, rows in groups:
        d[rows] = (inputs[rows] @ _meaning(b[0][expert], b[1][expert]).T).to(d.dtype)
    return None


def _in_turn(entry: Callable[..., Any]) -> Callable[..., Any]:
    """A first call compiles. The other cards' processes wait for that, and do not do the same."""

    @functools.wraps(entry)
    def call(*positional: Any, **named: Any) -> Any:
        with Path(os.environ[card_log.VARIABLE], "compiling").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return entry(*positional, **named)

    return call


def _answer_for_deep_gemm(module: Any) -> None:
    """vLLM's wrappers name no parameters, so ours do."""
    dense, grouped = map(_in_turn, (module.fp8_gemm_nt, module.m_grouped_fp8_gemm_nt_contiguous))

    def launch_dense(a: Scaled, b: Scaled, d: Tensor, *more: Any, **named: Any) -> Any:
        return dense(a, b, d, *more, **named)

    def launch_grouped(
        a: Scaled, b: Scaled, d: Tensor, layout: Tensor, alignment: int, **named: Any
    ) -> Any:
        del alignment  # The library keeps it, and may have another when a graph is replayed.
        return grouped(a, b, d, layout, **named)

    of_dense = Reference(_multiply, ["is_deep_gemm_e8m0_used"])
    module.fp8_gemm_nt = of_dense.around("deep_gemm::fp8_gemm_nt", launch_dense)
    answered = Reference(_multiply_by_experts).around("deep_gemm::m_grouped", launch_grouped)

    @functools.wraps(grouped)
    def with_alignment(*positional: Any, **named: Any) -> Any:
        aligned = getattr(module, "get_mk_alignment_for_contiguous_layout", lambda: [_BLOCK])
        return answered(*positional, alignment=aligned()[0], **named)

    module.m_grouped_fp8_gemm_nt_contiguous = with_alignment


def _quantize_and_multiply(
    input: Tensor, weight: Tensor, weight_scale: Tensor, results: Tensor
) -> None:
    if stays_zero(input):
        return clear(results)
    codes = torch.empty(input.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(len(input), input.shape[1] // _BLOCK, dtype=torch.float32)
    by_group(input, codes, scales, 1e-10, False)
    return _multiply((codes, scales), (weight, weight_scale), results)


def _answer_for_flashinfer(module: Any) -> None:
    name, reference = "fp8_blockscale_gemm_sm90", Reference(_quantize_and_multiply, ["out_dtype"])
    if entry := getattr(module, name, None):
        setattr(module, name, reference.around(f"flashinfer::{name}", _in_turn(entry)))


AFTER_IMPORT = {
    "vllm.utils.deep_gemm": _answer_for_deep_gemm,
    "flashinfer.gemm": _answer_for_flashinfer,
}
