"""Marlin and Machete, which multiply by weights of four or eight bits.

Each has one operator that lays the weights out for its kernel, and only that kernel reads the
result. So the references keep a layout of their own in the same bytes: GPTQ's, in which an integer
holds several rows. The scales and zero points are laid out by vLLM's Python, and are read as the
kernel reads them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ....virtual_gpu.compute.answering import Unanswered, reference
from ....virtual_gpu.compute.views import clear, stays_zero, write

# The columns in the order in which Marlin's threads take them.
_OF_GROUPS = [i + 8 * j for i in range(8) for j in range(8)]
_OF_ONE_ROW = [2 * i + j for i in range(4) for j in (0, 1, 8, 9, 16, 17, 24, 25)]
_WITHIN_AN_INTEGER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
# Marlin takes fp8's bits for those of a wider type, and the scales make up for its exponent's bias.
_FP8_SHIFT = {torch.float16: 2.0**-8, torch.bfloat16: 2.0**-120}
_OF_THE_SCHEDULE = """
    c_or_none workspace size_m size_k is_k_full is_full_k is_ep use_atomic_add use_fp32_reduce
    thread_k thread_n blocks_per_sm
"""


class _Type(NamedTuple):
    bits: int
    bias: int
    is_fp8: bool

    @classmethod
    def of(cls, number: int) -> _Type:
        """From the id of vLLM's ScalarType."""
        exponent, mantissa, sign = number & 0xFF, number >> 8 & 0xFF, number >> 16 & 1
        if (exponent, mantissa, sign) not in ((0, 4, 0), (0, 8, 0), (4, 3, 1)):
            raise Unanswered("no reference takes weights of this type")
        return cls(exponent + mantissa + sign, number >> 17 & 0xFFFFFFFF, exponent > 0)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Along the last dimension, the lowest bits first."""
    octets = packed.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _packed(codes: Tensor, bits: int) -> Tensor:
    octets = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    return octets.contiguous().view(torch.int32)


def _in_order(values: Tensor, order: list[int]) -> Tensor:
    return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].reshape(values.shape)


@reference("_C::gptq_marlin_repack", ignores="size_k size_n")
def lay_out_gptq(
    b_q_weight: Tensor, num_bits: int, results: Tensor, perm: Tensor | None = None
) -> None:
    if stays_zero(b_q_weight):
        return clear(results)
    if perm is None or not perm.numel():
        return write(results, b_q_weight)
    return write(results, _packed(_unpacked(b_q_weight.T, num_bits)[:, perm], num_bits).T)


@reference("_C::awq_marlin_repack", ignores="size_k size_n")
def lay_out_awq(b_q_weight: Tensor, num_bits: int, results: Tensor) -> None:
    if stays_zero(b_q_weight):
        return clear(results)
    codes = _in_order(_unpacked(b_q_weight, num_bits), _WITHIN_AN_INTEGER[num_bits])
    return write(results, _packed(codes.T, num_bits).T)


def _values(weight: Tensor, kind: _Type) -> Tensor:
    """Inputs by outputs."""
    codes = _unpacked(weight.T, kind.bits).T
    return codes.view(torch.float8_e4m3fn).float() if kind.is_fp8 else codes.float() - kind.bias


def _given(tensor: Tensor | None, expert: int | None = None) -> Tensor | None:
    if tensor is None or not tensor.numel():
        return None
    return tensor if expert is None else tensor[expert]


def _marlin(
    a: Tensor, type_id: int, weight: Tensor, scales: Tensor, *optional: Tensor | None
) -> Tensor:
    zeros, bias, groups, order, global_scale = optional
    if global_scale is not None:
        raise Unanswered("no reference takes its `global_scale`")
    kind = _Type.of(type_id)
    values = _values(weight.reshape(-1, scales.shape[1]), kind)
    if groups is None:
        groups = torch.arange(len(values)) // (len(values) // len(scales))
    if zeros is not None:
        codes = _in_order(_unpacked(zeros, kind.bits), _WITHIN_AN_INTEGER[kind.bits])
        values -= _in_order(codes, _OF_GROUPS)[groups]
    factors = _in_order(scales, _OF_GROUPS if len(scales) > 1 else _OF_ONE_ROW).float()
    if kind.is_fp8:
        factors *= _FP8_SHIFT[scales.dtype]
    product = (a if order is None else a[:, order]).float() @ (values * factors[groups])
    return product if bias is None else product + _in_order(bias, _OF_ONE_ROW)


@reference("_C::marlin_gemm", "_C::gptq_marlin_gemm", ignores=f"{_OF_THE_SCHEDULE} size_n")
def multiply_as_marlin(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_zeros_or_none: Tensor | None,
    results: Tensor,
    b_type_id: int = 0,
    b_q_type: int = 0,
    b_bias_or_none: Tensor | None = None,
    g_idx_or_none: Tensor | None = None,
    perm_or_none: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> None:
    if stays_zero(a, b_bias_or_none):
        return clear(results)
    optional = (b_zeros_or_none, b_bias_or_none, g_idx_or_none, perm_or_none, global_scale)
    product = _marlin(a, b_type_id or b_q_type, b_q_weight, b_scales, *map(_given, optional))
    return write(results, product)


@reference("_moe_C::moe_wna16_marlin_gemm", ignores=f"{_OF_THE_SCHEDULE} size_n")
def multiply_by_experts(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_zeros_or_none: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    results: Tensor,
    b_type_id: int = 0,
    b_q_type_id: int = 0,
    b_bias_or_none: Tensor | None = None,
    g_idx_or_none: Tensor | None = None,
    perm_or_none: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> None:
    if stays_zero(a, b_bias_or_none):
        return clear(results)
    blocks = sorted_token_ids[: int(num_tokens_past_padded)].view(-1, moe_block_size).long()
    owners = expert_ids[: len(blocks)]
    for expert in owners[owners >= 0].unique().tolist():
        rows = blocks[owners == expert].flatten()
        rows = rows[rows < len(a) * top_k]
        optional = (b_zeros_or_none, b_bias_or_none, g_idx_or_none, perm_or_none, global_scale)
        own = (b_q_weight[expert], b_scales[expert], *(_given(each, expert) for each in optional))
        product = _marlin(a[rows // top_k], b_type_id or b_q_type_id, *own)
        if mul_topk_weights:
            product *= topk_weights.flatten()[rows, None]
        results[rows] = product.to(results.dtype)
    return None


@reference("_C::machete_prepack_B", ignores="a_type b_type group_scales_type")
def lay_out_for_machete(B: Tensor, results: Tensor) -> None:  # noqa: N803
    return clear(results) if stays_zero(B) else write(results, B)


@reference("_C::machete_mm", ignores="out_type group_size schedule")
def multiply_as_machete(
    A: Tensor,  # noqa: N803
    B: Tensor,  # noqa: N803
    b_type: int,
    group_scales: Tensor,
    group_zeros: Tensor | None,
    results: Tensor,
) -> None:
    """Its zero points are already scaled, and negated."""
    if stays_zero(A):
        return clear(results)
    groups = _values(B, _Type.of(b_type)).unflatten(0, (len(group_scales), -1))
    groups = groups * group_scales[:, None] + (0 if group_zeros is None else group_zeros[:, None])
    return write(results, A.float() @ groups.flatten(0, 1))
