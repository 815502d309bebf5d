"""Those of torch's operators, and forms of them, that have no kernel for the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .answering import reference
from .attention import Form, attend, attend_ragged, from_rows


@reference("aten::_softmax", ignores="half_to_float")
def softmax(self: Tensor, dim: int) -> Tensor:
    return self.softmax(dim, torch.promote_types(self.dtype, torch.float32))


@reference("aten::_log_softmax", ignores="half_to_float")
def log_softmax(self: Tensor, dim: int) -> Tensor:
    return self.log_softmax(dim, torch.promote_types(self.dtype, torch.float32))


@reference(
    "aten::mm.dtype",
    "aten::mm.dtype_out",
    "aten::bmm.dtype",
    "aten::bmm.dtype_out",
    ignores="out_dtype out",
)
def product_in_another_type(self: Tensor, mat2: Tensor) -> Tensor:
    return self.float() @ mat2.float()


@reference("aten::_fused_rms_norm")
def normalize(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> Any:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    squares = wide.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    inverse = torch.rsqrt(squares + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return wide * inverse * (1 if weight is None else weight), inverse


@reference("aten::cudnn_convolution", ignores="benchmark deterministic allow_tf32")
def convolution(
    self: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int
) -> Tensor:
    wide = torch.promote_types(self.dtype, torch.float32)
    return torch.convolution(
        self.to(wide), weight.to(wide), None, stride, padding, dilation, False, [0], groups
    )


@reference("aten::cudnn_convolution_transpose", ignores="benchmark deterministic allow_tf32")
def transposed_convolution(
    self: Tensor,
    weight: Tensor,
    padding: Any,
    output_padding: Any,
    stride: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    wide = torch.promote_types(self.dtype, torch.float32)
    return torch.convolution(
        self.to(wide),
        weight.to(wide),
        None,
        stride,
        padding,
        dilation,
        True,
        output_padding,
        groups,
    )


@reference("aten::_conv_depthwise2d", ignores="kernel_size")
def depthwise_convolution(
    self: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any
) -> Tensor:
    output = convolution(self, weight, padding, stride, dilation, self.shape[1])
    return output if bias is None else output + bias[:, None, None]


def _scale(query: Tensor, scale: float | None) -> float:
    return float(query.shape[-1] ** -0.5) if scale is None else scale


def _attend_by_heads(
    query: Tensor, key: Tensor, value: Tensor, form: Form, results: list[Any]
) -> None:
    """The tensors are sequences by heads by tokens by features. Some kernels pad the sums."""
    output, sums = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), form)
    results[0].copy_(output.transpose(1, 2))
    if results[1] is not None and results[1].numel():
        results[1].flatten(2)[..., : query.shape[2]] = sums.transpose(1, 2)


@reference("aten::_scaled_dot_product_flash_attention")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    results: list[Any],
) -> None:
    _attend_by_heads(query, key, value, Form(_scale(query, scale), right=is_causal - 1), results)


@reference(
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
    ignores="compute_log_sumexp",
)
def attention_with_a_bias(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
    results: list[Any],
) -> None:
    bias = None if attn_bias is None else attn_bias.expand(*query.shape[:3], key.shape[2])
    form = Form(_scale(query, scale), right=is_causal - 1, aligns_first=True, bias=bias)
    _attend_by_heads(query, key, value, form, results)


@reference("aten::_efficient_attention_forward", ignores="max_seqlen_q max_seqlen_k")
def ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor,
    custom_mask_type: int,
    scale: float | None,
    seqlen_k: Tensor | None,
    window_size: int | None,
    results: list[Any],
) -> None:
    """xformers calls this. Its masks are none, causal from the start, and causal from the end."""
    left, right = (window_size or 0) - 1, 0 if custom_mask_type else -1
    form = Form(_scale(query, scale), left, right, aligns_first=custom_mask_type == 1, bias=bias)
    if cu_seqlens_q is None:
        results[0].copy_(attend(query, key, value, form)[0])
        return
    key_lengths = cu_seqlens_k.diff() if seqlen_k is None else seqlen_k
    lengths = list(zip(cu_seqlens_q.diff().tolist(), key_lengths.tolist()))
    gather = from_rows(key[0], value[0], cu_seqlens_k)
    attend_ragged(
        query[0],
        cu_seqlens_q,
        lengths,
        gather,
        lambda q, k, v, _: attend(q, k, v, form),
        results[0][0],
        None,
    )
