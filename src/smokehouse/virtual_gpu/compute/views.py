"""The card's memory is the host's, so a CPU tensor can lie over the bytes of a CUDA one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import card

LARGE = 2**18  # bytes, from which it pays to ask whether a tensor is zero
_WARM_UP_LOGITS = 2**24
_CPU = torch.device("cpu")
_SIGN_BITS = {1: 0x8080808080808080, 2: 0x8000800080008000, 4: 0x8000000080000000}


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0


def _view_of(tensor: Tensor) -> Tensor:
    """It does not keep the memory, just as a kernel's argument would not."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), _CPU, extent(tensor))
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(storage, 0, tensor.shape, tensor.stride())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def on_host(value: Any, made: list[Tensor]) -> Any:
    """Any arguments or results, with views in place of the card's tensors. `made` gets those."""
    if isinstance(value, Tensor) and value.is_cuda:
        made.append(_view_of(value))
        return made[-1]
    if isinstance(value, (list, tuple)):
        return [on_host(each, made) for each in value]
    if isinstance(value, dict):
        return {name: on_host(each, made) for name, each in value.items()}
    return _CPU if isinstance(value, torch.device) else value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def is_zero(tensor: Tensor) -> bool:
    """False too if there is something between its elements. Without weights, -0 counts as 0."""
    has_signs = tensor.is_floating_point() and card.is_weightless()
    ignored = _SIGN_BITS.get(tensor.element_size(), 0) if has_signs else 0
    return bool(card.is_zero(tensor.data_ptr(), extent(tensor), ignored))


def stays_zero(*tensors: Tensor | None) -> bool:
    """Whether the model has no weights and these inputs are zero, so that nothing need be done."""
    return bool(card.is_weightless() and all(each is None or is_zero(each) for each in tensors))


def is_thrown_away(logits: Tensor) -> bool:
    """Whether a server without weights only warms its sampler up with this large batch."""
    if logits.numel() < _WARM_UP_LOGITS or not card.is_warming_up():
        return False
    card.log_work("cut_in_warm_up", "the sampler")
    return True


def clear(view: Tensor) -> None:
    """In such a way that a large one takes no memory."""
    if extent(view) == view.nbytes:
        card.clear(view.data_ptr(), view.nbytes)
    elif not is_zero(view):
        view.zero_()


def write(views: Any, values: Any) -> None:
    """Results, in the shape in which the operator returns them. None leaves one as it is."""
    if isinstance(views, list) and values is not None:
        for view, value in zip(views, values):
            write(view, value)
    elif isinstance(views, Tensor) and values is not None and views.numel() and values.numel():
        if values.data_ptr() == views.data_ptr():
            return
        if views.nbytes >= LARGE and is_zero(values):
            clear(views)
        else:
            views.copy_(values.reshape(views.shape))
