"""vLLM's own all-reduce, for cards that reach each other's memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....virtual_gpu.compute import card
from ....virtual_gpu.compute.answering import reference
from ....virtual_gpu.compute.views import clear

_groups: dict[int, tuple[int, int]] = {}  # by vLLM's handle: the card's communicator, and its size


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


AFTER_IMPORT = {"vllm._custom_ops": _watch_groups}
