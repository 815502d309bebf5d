"""vLLM's own all-reduce and FlashInfer's, for cards that reach each other's memory."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ....virtual_gpu.compute import card
from ....virtual_gpu.compute.answering import Reference, Unanswered, reference
from ....virtual_gpu.compute.views import clear, stays_zero, tensors_in
from .layers import rms_norm
from .scaled import by_a_fixed_scale

# The card's communicator and its size, by vLLM's handle or the address of FlashInfer's workspace.
_groups: dict[int, tuple[int, int]] = {}
_WITH_NORM, _WITH_FP8 = (1, 2, 4), (2, 4)  # FlashInfer's patterns, beside the plain 0


def _watch_groups(wrappers: Any) -> None:
    """A group is named after the first rank's buffer, which all of them share."""
    if not (start := getattr(wrappers, "init_custom_ar", None)):
        return

    def start_and_join(ipc_tensors: list[int], rank_data: Tensor, rank: int, *others: Any) -> int:
        handle: int = start(ipc_tensors, rank_data, rank, *others)
        name = f"shared-{card.number_of_shared(ipc_tensors[0])}"
        _groups[handle] = card.join(name.encode(), rank, len(ipc_tensors)), len(ipc_tensors)
        return handle

    wrappers.init_custom_ar = start_and_join


@reference("_C_custom_ar::all_reduce", ignores="reg_buffer reg_buffer_sz_bytes")
def all_reduce(fa: int, inp: Tensor, out: Tensor) -> None:
    communicator, size = _groups[fa]
    for peer in range(size):
        card.send(communicator, peer, inp.data_ptr(), inp.nbytes)
    parts = [torch.empty_like(inp) for _ in range(size)]
    filled = [
        p
        for peer, p in enumerate(parts)
        if card.receive(communicator, peer, p.data_ptr(), p.nbytes)
    ]
    if filled:
        out.copy_(torch.stack(filled).sum(0, dtype=torch.float32))
    else:
        clear(out)


def _reduce_and_norm(
    allreduce_in: Tensor,
    workspace_ptrs: Tensor,
    pattern_code: int,
    allreduce_out: Tensor | None,
    residual_in: Tensor,
    residual_out: Tensor,
    norm_out: Tensor | None,
    quant_out: Tensor,
    rms_gamma: Tensor,
    rms_eps: float,
    scale_factor: Any,
    weight_bias: float | None = None,
) -> None:
    if pattern_code and pattern_code not in _WITH_NORM:
        raise Unanswered(f"no reference takes its pattern {pattern_code}")
    total = torch.empty_like(allreduce_in) if allreduce_out is None else allreduce_out
    all_reduce(workspace_ptrs.data_ptr(), allreduce_in, total)
    if not pattern_code:
        return
    if stays_zero(total, residual_in):
        for result in tensors_in([residual_out, norm_out, quant_out]):
            clear(result)
        return
    rows = residual_out.copy_(total + residual_in).view(-1, rms_gamma.numel())
    normed = torch.empty_like(rows) if norm_out is None else norm_out.view_as(rows)
    rms_norm(normed, rows, rms_gamma.float() + (weight_bias or 0), rms_eps)
    if pattern_code in _WITH_FP8:
        by_a_fixed_scale(quant_out, normed, torch.as_tensor(scale_factor))


_OF_ITS_WORK = """
    world_size world_rank token_num hidden_dim launch_with_pdl trigger_completion_at_end fp32_acc
    use_oneshot layout_code metadata scale_out
""".split()  # noqa: SIM905


def _answer_for_flashinfer(module: Any) -> None:
    """All ranks of a group make their workspaces in the same order."""
    if not (create := getattr(module, "trtllm_create_ipc_workspace_for_all_reduce_fusion", None)):
        return

    @functools.wraps(create)
    def create_and_join(tp_rank: int, tp_size: int, *others: Any, **named: Any) -> Any:
        made = create(tp_rank, tp_size, *others, **named)
        first = torch.distributed.get_rank() - tp_rank
        name = f"flashinfer-{first}-{len(_groups)}"
        _groups[made[1].data_ptr()] = card.join(name.encode(), tp_rank, tp_size), tp_size
        return made

    module.trtllm_create_ipc_workspace_for_all_reduce_fusion = create_and_join
    # It marks the places of a workspace that only the kernel reads.
    module.trtllm_lamport_initialize = Reference(lambda: None, ["*"]).around(
        "flashinfer::trtllm_lamport_initialize", module.trtllm_lamport_initialize
    )
    module.trtllm_allreduce_fusion = Reference(_reduce_and_norm, _OF_ITS_WORK).around(
        "flashinfer::trtllm_allreduce_fusion", module.trtllm_allreduce_fusion
    )


AFTER_IMPORT = {
    "vllm._custom_ops": _watch_groups,
    "flashinfer.comm.trtllm_ar": _answer_for_flashinfer,
}
