"""torch's operators on large tensors of zeros, whose results are known without computing them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import card
from .answering import Unanswered, require_within
from .views import LARGE, clear, is_thrown_away, is_zero, tensors_in

if TYPE_CHECKING:
    from .operators import Operator

_MOST_ELEMENTS = 2**28  # of a result that is computed for a model without weights
FEWEST_WEIGHTS = 64  # A shorter tensor is a scale, which a server may divide by.
_ADDED = ("self", "bias")
# Each with its factors. Anything else that it has is added, or is a scale.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_int_mm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("cudnn_convolution", "_conv_depthwise2d"), ("self", "weight")),
    "baddbmm": ("batch1", "batch2"),
    "mul": ("self", "other"),
}
_KEEP_ZEROS = (
    *("cat", "flip", "roll", "sum", "mean", "amax", "amin", "max", "min", "aminmax", "any"),
    *("linalg_vector_norm", "cumsum", "_fused_rms_norm", "__lshift__", "__rshift__"),
)
_OF_A_SAMPLER = ("_softmax", "_log_softmax", "sort", "topk", "argmax")
_DRAWS = ("uniform", "normal", "random")


def _all_zero(tensors: Any) -> bool:
    return all(map(is_zero, sorted(tensors_in(tensors), key=Tensor.numel)))


def _pointwise_keeps_zeros(
    operator: Operator, inputs: dict[str, Any], arguments: dict[str, Any]
) -> bool:
    """One element tells, where each tensor has only one value."""
    if not _all_zero([each for each in tensors_in(inputs) if each.numel() > 1]):
        return False
    single = {
        name: value[(slice(1),) * value.dim()].clone() if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
    values = operator.on_cpu(single)
    return _all_zero([values, *(single[name] for name in operator.written)])


def _picks_zeros(base: str, inputs: dict[str, Any]) -> bool:
    table = inputs["self"]
    if base == "index_select":
        require_within(inputs["index"], table.shape[inputs["dim"]], "the index", card.ASSERT)
        return is_zero(table)
    for size, indices in zip(table.shape, inputs["indices"]):
        if indices is not None and indices.dtype in (torch.bool, torch.uint8):
            return False
        if indices is not None:
            require_within(indices + size * (indices < 0), size, "the index", card.ASSERT)
    return is_zero(table)


def _is_zero_without_weights(operator: Operator, arguments: dict[str, Any]) -> bool:
    base = operator.base.removesuffix("_") if operator.base[0] != "_" else operator.base
    inputs = {name: value for name, value in arguments.items() if name not in operator.outs}
    if factors := _PRODUCTS.get(base):
        added = [inputs.get(name) for name in _ADDED if name not in factors]
        smallest_first = sorted(
            tensors_in([inputs.get(name) for name in factors]), key=Tensor.numel
        )
        return any(map(is_zero, smallest_first)) and _all_zero(added)
    if base in ("index", "index_select"):
        return _picks_zeros(base, inputs)
    if base in _OF_A_SAMPLER:
        return inputs["self"].is_floating_point() and is_thrown_away(inputs["self"])
    if base == "_index_put_impl_":  # which changes nothing where its masks pick nothing
        masks = inputs["indices"]
        is_masked = all(each is not None and each.dtype == torch.bool for each in masks)
        return is_masked and _all_zero([inputs["self"], masks])
    if base in _KEEP_ZEROS:
        return _all_zero(inputs)
    return torch.Tag.pointwise in operator.tags and _pointwise_keeps_zeros(
        operator, inputs, arguments
    )


def _draws_weights(operator: Operator, arguments: dict[str, Any]) -> bool:
    """Zero is one of the values that the server's own random weights could have."""
    if operator.base.rstrip("_") not in _DRAWS or operator.written != ["self"]:
        return False
    has_zero = arguments.get("from", 0) <= 0 <= (arguments.get("to") or 0)
    return bool(has_zero and arguments["self"].numel() >= FEWEST_WEIGHTS)


def _gives_zeros(operator: Operator, arguments: dict[str, Any], results: Any) -> bool:
    if card.is_weightless() and _draws_weights(operator, arguments):
        return True
    if results is None or all(each.nbytes < LARGE for each in tensors_in([arguments, results])):
        return False
    if operator.base in ("zero_", "fill_"):
        value = arguments.get("value", 0)
        return is_zero(value) if isinstance(value, Tensor) else repr(value) in ("0", "0.0", "False")
    if operator.base == "copy_":
        return is_zero(arguments["src"])
    if not card.is_weightless():
        return False
    if _is_zero_without_weights(operator, arguments):
        return True
    if not operator.written and any(each.numel() > _MOST_ELEMENTS for each in tensors_in(results)):
        raise Unanswered("it is too large to compute")
    return False


def _clears_rows(operator: Operator, arguments: dict[str, Any]) -> bool:
    """As of the counts for penalties, which have a row of the vocabulary for each sequence."""
    if operator.base != "index_fill_" or (arguments["dim"], repr(arguments["value"])) != (0, "0"):
        return False
    table, rows = arguments["self"], arguments["index"]
    if not table.dim() or table.nbytes < LARGE * len(table) or (rows < 0).any():
        return False
    require_within(rows, len(table), "the index", card.ASSERT)
    for row in rows.flatten().tolist():
        clear(table[row])
    return True


def clears(operator: Operator, arguments: dict[str, Any], results: Any) -> bool:
    """Whether the results are zero, and have now been cleared."""
    if _clears_rows(operator, arguments):
        return True
    if not _gives_zeros(operator, arguments, results):
        return False
    for view in tensors_in(results):
        clear(view)
    return True
