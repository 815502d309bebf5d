"""How a mixture of experts routes its tokens."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ....virtual_gpu.compute.answering import reference
from ....virtual_gpu.compute.views import clear, stays_zero, write

_SIGMOID = 1


def _choose(
    scores: Tensor,
    weights: Tensor,
    experts: Tensor,
    bias: Tensor | None,
    renormalize: bool,
    is_padding: Tensor | None,
) -> None:
    """Of equal scores, the first expert wins."""
    order = (scores if bias is None else scores + bias).sort(descending=True, stable=True).indices
    chosen = order[:, : experts.shape[1]]
    own = scores.gather(1, chosen)
    weights.copy_(own / own.sum(1, keepdim=True) if renormalize else own)
    experts.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))


@reference("_moe_C::topk_softmax", ignores="token_expert_indices")
def route_by_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    _choose(
        gating_output.float().softmax(1), topk_weights, topk_indices, bias, renormalize, is_padding
    )


@reference("_moe_C::topk_sigmoid", ignores="token_expert_indices")
def route_by_sigmoid(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    routed_scaling_factor: float = 1,
    is_padding: Tensor | None = None,
) -> None:
    _choose(
        gating_output.float().sigmoid(), topk_weights, topk_indices, bias, renormalize, is_padding
    )
    topk_weights *= routed_scaling_factor


@reference("_moe_C::moe_align_block_size")
def group_by_expert(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    maybe_expert_map: Tensor | None = None,
) -> None:
    """Each expert's tokens fill whole blocks, which are padded with the number of all tokens."""
    experts = topk_ids.flatten().long()
    experts = experts.masked_fill(experts >= num_experts, -1)
    if maybe_expert_map is not None:
        experts = torch.where(experts >= 0, maybe_expert_map[experts].long(), -1)
    tokens = (experts >= 0).nonzero().flatten()
    experts, order = experts[tokens].sort(stable=True)
    counts = torch.bincount(experts, minlength=num_experts)
    blocks = -(-counts // block_size)
    padding = blocks * block_size - counts
    places = torch.arange(len(tokens)) + (padding.cumsum(0) - padding)[experts]
    sorted_token_ids.fill_(topk_ids.numel())[places] = tokens[order].to(sorted_token_ids.dtype)
    owners = torch.arange(num_experts).repeat_interleave(blocks)
    experts_ids.fill_(-1)[: len(owners)] = owners
    num_tokens_post_pad.fill_(len(owners) * block_size)


@reference("_moe_C::moe_sum")
def sum_over_experts(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if stays_zero(input):
        return clear(output)
    if topk_ids is not None:
        is_here = (
            (topk_ids >= 0) if expert_map is None else (topk_ids >= 0) & (expert_map[topk_ids] >= 0)
        )
        input = input.masked_fill(~is_here[..., None], 0)
    return write(output, input.sum(1, dtype=torch.float32))


@reference("_moe_C::grouped_topk", ignores="topk")
def route_within_groups(
    scores: Tensor,
    n_group: int,
    topk_group: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int,
    results: list[Tensor],
    is_padding: Tensor | None = None,
) -> None:
    """A group is as good as its two best experts together."""
    scores = scores.float().sigmoid() if scoring_func == _SIGMOID else scores.float()
    grouped = (scores + bias).unflatten(1, (n_group, -1))
    order = grouped.topk(2).values.sum(2).sort(descending=True, stable=True).indices
    barred = torch.zeros_like(grouped[..., 0]).scatter_(1, order[:, topk_group:], -math.inf)
    biases = bias + barred.repeat_interleave(grouped.shape[2], 1)
    _choose(scores, results[0], results[1], biases, renormalize, is_padding)
    results[0] *= routed_scaling_factor
