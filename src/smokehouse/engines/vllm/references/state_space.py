"""The compiled parts of layers that keep a state. Their scans are Triton's."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ....virtual_gpu.compute.answering import reference, require_within
from ....virtual_gpu.compute.views import clear, stays_zero, write


@reference("_C::gdn_prefill_conv", ignores="num_k_heads head_dim")
def convolve_for_gated_delta(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,  # noqa: N803
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    output_g_exp: bool,
    beta_scale: float,
    null_block_id: int,
) -> None:
    """A causal convolution over each sequence, which begins with the inputs that its state kept."""
    decay = -A_log.exp() * functional.softplus(a.float() + dt_bias)
    write([g, beta], [decay.exp() if output_g_exp else decay, beta_scale * b.float().sigmoid()])
    slots, kept = cache_indices.reshape(len(cache_indices), -1)[:, 0], weight.shape[1] - 1
    spans = zip(query_start_loc.tolist(), query_start_loc[1:].tolist())
    is_zero = stays_zero(x, weight)
    for output in (q, k, v) if is_zero else ():
        clear(output)
    for (start, end), slot, has_state in zip(spans, slots, has_initial_state):
        if start == end or slot == null_block_id:
            continue
        require_within(slot, len(conv_states), "the state")
        if is_zero:
            continue
        state = conv_states[int(slot), :, :kept]
        inputs = torch.cat([state if has_state else torch.zeros_like(state), x[start:end].T], 1)
        state.copy_(inputs[:, -kept:])
        mixed = (inputs.float().unfold(1, kept + 1, 1) * weight[:, None]).sum(2)
        heads = functional.silu(mixed).T.unflatten(1, (-1, q.shape[2]))
        parts = heads.split([each.shape[1] for each in (q, k, v)], 1)
        for output, part in zip((q, k), parts):
            output[start:end] = part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        v[start:end] = parts[2]
