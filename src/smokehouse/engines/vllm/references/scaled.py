"""Activations that are scaled into eight bits, and the products of such matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from ....virtual_gpu.compute.answering import Unanswered, reference
from ....virtual_gpu.compute.views import clear, stays_zero, write
from .layers import rms_norm, silu_and_mul

_LEAST_FP8_SCALE = 1 / (448 * 512)


def _most(dtype: torch.dtype) -> float:
    return float((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)


def _store(result: Tensor, values: Tensor, scales: Tensor, offsets: Tensor | float = 0) -> None:
    """There is a scale for all values, or for each equal share of them in their order."""
    scaled, most = values.float().reshape(scales.numel(), -1), _most(result.dtype)
    scaled = (scaled / scales.reshape(-1, 1)).nan_to_num()
    if result.is_floating_point():
        write(result, scaled.clamp(-most, most).to(result.dtype))
    else:
        write(result, (scaled.round() + offsets).clamp(-most - 1, most))


@reference("_C::static_scaled_fp8_quant", ignores="group_shape")
@reference("_C::static_scaled_int8_quant")
def by_a_fixed_scale(
    result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None = None
) -> None:
    if stays_zero(input, azp):
        return clear(result)
    if scale.numel() > 1:
        raise Unanswered("no reference takes more than one fixed scale")
    return _store(result, input, scale, 0 if azp is None else azp)


@reference("_C::dynamic_scaled_fp8_quant", "_C::dynamic_scaled_int8_quant")
def by_the_largest(
    result: Tensor,
    input: Tensor,
    scale: Tensor,
    scale_ub: Tensor | None = None,
    least: float = 0,
    as_powers_of_two: bool = False,
) -> None:
    is_zero = stays_zero(input)
    largest = torch.zeros(scale.numel())
    if not is_zero:
        largest = input.float().reshape(scale.numel(), -1).abs().amax(1)
    if scale_ub is not None:
        largest = largest.clamp(max=float(scale_ub))
    scales = (largest / _most(result.dtype)).clamp(min=least)
    write(scale, scales.log2().ceil().exp2() if as_powers_of_two else scales)
    return clear(result) if is_zero else _store(result, input, scale)


@reference("_C::dynamic_per_token_scaled_fp8_quant")
def by_token(result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None) -> None:
    least = _LEAST_FP8_SCALE if result.is_floating_point() else 0
    tokens = input.numel() // input.shape[-1]  # The results may have rows of padding.
    rows = result.view(-1, input.shape[-1])[:tokens]
    by_the_largest(rows, input, scale.view(-1)[:tokens], scale_ub, least)


@reference(
    "_C::per_token_group_fp8_quant",
    ignores="group_size fp8_min fp8_max dummy_is_scale_transposed dummy_is_tma_aligned",
)
def by_group(
    input: Tensor, output_q: Tensor, output_s: Tensor, eps: float, scale_ue8m0: bool
) -> None:
    by_the_largest(output_q, input, output_s, None, eps / _most(output_q.dtype), scale_ue8m0)


def _normed(input: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    if stays_zero(input, residual):
        return input
    normed = torch.empty(input.shape, dtype=input.dtype)
    rms_norm(normed, input if residual is None else residual.add_(input), weight, epsilon)
    return normed


@reference("_C::rms_norm_static_fp8_quant", "_C::fused_add_rms_norm_static_fp8_quant")
def norm_by_a_fixed_scale(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    residual: Tensor | None = None,
) -> None:
    by_a_fixed_scale(result, _normed(input, residual, weight, epsilon), scale)


@reference("_C::rms_norm_dynamic_per_token_quant")
@reference("_C::rms_norm_per_block_quant", ignores="group_size is_scale_transposed")
def norm_by_the_largest(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
) -> None:
    normed = _normed(input, residual, weight, epsilon)
    by_the_largest(result, normed, scale, scale_ub, _LEAST_FP8_SCALE)


def _activated(input: Tensor) -> Tensor:
    if stays_zero(input):
        return input
    activated = input.new_empty(*input.shape[:-1], input.shape[-1] // 2)
    silu_and_mul(input, activated)
    return activated


@reference("_C::silu_and_mul_quant")
def activate_by_a_fixed_scale(result: Tensor, input: Tensor, scale: Tensor) -> None:
    by_a_fixed_scale(result, _activated(input), scale)


@reference("_C::silu_and_mul_per_block_quant", ignores="group_size is_scale_transposed")
def activate_by_group(out: Tensor, input: Tensor, scales: Tensor, scale_ub: Tensor | None) -> None:
    by_the_largest(out, _activated(input), scales, scale_ub, _LEAST_FP8_SCALE)


@reference("_C::cutlass_scaled_mm", "_C::cutlass_scaled_mm_azp")
def multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
) -> None:
    if stays_zero(a, bias, azp_adj):
        return clear(out)
    if a_scales.dim() == 2 and a_scales.shape[1] > 1:  # a scale for each block
        width = a.shape[1] // a_scales.shape[1]
        of_b = b_scales.repeat_interleave(width, 0).repeat_interleave(width, 1)[:, : b.shape[1]]
        product = (a.float() * a_scales.repeat_interleave(width, 1)) @ (b.float() * of_b)
    else:
        product = a.float() @ b.float()
        if azp_adj is not None:
            product -= azp_adj.reshape(1, -1) * (1 if azp is None else azp.reshape(-1, 1))
        product *= a_scales.reshape(-1, 1) * b_scales.reshape(1, -1)
    return write(out, product if bias is None else product + bias)
