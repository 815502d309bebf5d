"""vLLM's norms, activations, rotations and penalties."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ....virtual_gpu.compute.answering import reference, require_within
from ....virtual_gpu.compute.views import clear, stays_zero, write


@reference("_C::rms_norm")
def rms_norm(result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    if stays_zero(input):
        return clear(result)
    wide = input.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return write(result, normed if weight is None else normed.to(input.dtype) * weight)


@reference("_C::fused_add_rms_norm")
def add_and_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    if not stays_zero(input, residual):
        rms_norm(input, residual.add_(input), weight, epsilon)


def _gated(activation: Callable[[Tensor], Tensor], gate: int = 0) -> Callable[..., None]:
    """Some of these operators call their output `result`, and the others `out`."""

    def compute(input: Tensor, result: Tensor | None = None, out: Tensor | None = None) -> None:
        output = out if result is None else result
        if stays_zero(input):
            return clear(output)
        halves = input.chunk(2, -1)
        return write(output, activation(halves[gate].float()).to(input.dtype) * halves[1 - gate])

    return compute


def _plain(activation: Callable[[Tensor], Tensor]) -> Callable[..., None]:
    return lambda input, out: write(out, activation(input.float()))


_gelu_tanh = functools.partial(functional.gelu, approximate="tanh")
silu_and_mul = reference("_C::silu_and_mul")(_gated(functional.silu))
reference("_C::mul_and_silu")(_gated(functional.silu, gate=1))
reference("_C::gelu_and_mul")(_gated(functional.gelu))
reference("_C::gelu_tanh_and_mul")(_gated(_gelu_tanh))
reference("_C::gelu_new", "_C::gelu_fast")(_plain(_gelu_tanh))
reference("_C::gelu_quick")(_plain(lambda x: x * torch.sigmoid(1.702 * x)))


@reference("_C::swigluoai_and_mul")
def clamped_swiglu(out: Tensor, input: Tensor, alpha: float, limit: float) -> None:
    if stays_zero(input):
        return clear(out)
    gate, up = input[..., ::2].float().clamp(max=limit), input[..., 1::2].clamp(-limit, limit)
    return write(out, gate * torch.sigmoid(alpha * gate) * (up + 1))


@reference("_C::dsv3_fused_a_gemm", ignores="enable_pdl")
def multiply(output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
    return clear(output) if stays_zero(mat_a) else write(output, mat_a.float() @ mat_b.float())


@reference("_C::rotary_embedding")
def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    require_within(positions, len(cos_sin_cache), "the position")
    if stays_zero(query, key):
        return
    cos, sin = cos_sin_cache[positions].float().unsqueeze(-2).chunk(2, -1)
    sin = -sin if inverse else sin
    for tensor in (each for each in (query, key) if each is not None):
        heads = tensor.view(*positions.shape, -1, head_size)
        turned = heads[..., rope_dim_offset : rope_dim_offset + cos_sin_cache.shape[-1]]
        first, second = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
        results = first * cos - second * sin, second * cos + first * sin
        first.copy_(results[0])
        second.copy_(results[1])


@reference("_C::apply_repetition_penalties_")
def penalize(
    logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
) -> None:
    penalties = torch.where(prompt_mask | output_mask, repetition_penalties[:, None], 1)
    logits.copy_(torch.where(logits > 0, logits / penalties, logits * penalties))


@reference("_C::vocab_parallel_embedding")
def embed_own_tokens(
    out: Tensor,
    input_ids: Tensor,
    weight: Tensor,
    org_vocab_start_index: int,
    org_vocab_end_index: int,
    num_org_vocab_padding: int,
    added_vocab_start_index: int,
    added_vocab_end_index: int,
) -> None:
    """A card has a range of the vocabulary, some padding, and a range of the added tokens."""
    is_original = (input_ids >= org_vocab_start_index) & (input_ids < org_vocab_end_index)
    is_added = (input_ids >= added_vocab_start_index) & (input_ids < added_vocab_end_index)
    first_added = org_vocab_end_index - org_vocab_start_index + num_org_vocab_padding
    rows = is_original * (input_ids - org_vocab_start_index)
    rows += is_added * (input_ids - added_vocab_start_index + first_added)
    require_within(rows, len(weight), "the token")
    if stays_zero(weight):
        return clear(out)
    return write(out, weight[rows].masked_fill_(~(is_original | is_added)[:, None], 0))
