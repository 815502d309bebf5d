"""Puts `answer` around the CUDA kernel of each operator that the card can compute."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey

from . import card, cuda_only, hollow  # noqa: F401 - It registers its references.
from .answering import REFERENCES, Reference, answer, untraced
from .operators import Operator

# They launch nothing, or only copy bytes, which the driver does.
_LEFT_ALONE = ("empty", "empty_strided", "resize_", "set_", "record_stream", "_local_scalar_dense")
# torch calls it with a number that it wrapped in a CUDA tensor, which it cannot hand to Python.
_NOT_FOR_PYTHON = "aten::pow.Tensor_Tensor_out"
_COPY = "aten::copy_"  # It has one kernel for all devices.
_hooked: set[str] = set()


def _is_plain_copy(target: Any, source: Any, *_: object) -> bool:
    """One between the card and the host converts with further calls, which are answered."""
    if not (target.is_cuda and source.is_cuda):
        return True
    forms = [
        (t.dtype, t.shape, t.is_contiguous(), t.is_conj(), t.is_neg()) for t in (target, source)
    ]
    return bool(forms[0] == forms[1] and target.is_contiguous())


def _kernel_around(name: str, original: Callable[..., Any] | None) -> Callable[..., Any]:
    operator_of = functools.cache(lambda: Operator(name))

    @untraced
    def kernel(keys: Any, *positional: Any, **named: Any) -> Any:
        operator = operator_of()
        positional = operator.with_tensors(positional)
        if original:
            launch = functools.partial(original, keys, *positional, **named)
        else:
            keys = keys & torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
            launch = functools.partial(operator.overload.redispatch, keys, *positional, **named)
        is_ours = keys.has(DispatchKey.CUDA) and not card.is_answered()
        if is_ours and name == _COPY and hollow.is_from_a_hollow_file(positional[1]):
            positional[1].expand_as(positional[0])  # which raises if the shapes do not agree
            return positional[0].zero_()
        if not is_ours or (name == _COPY and _is_plain_copy(*positional)):
            return launch()
        arguments = operator.arguments_of(positional, named)
        results = answer(name, launch, operator.compute, arguments, operator.by_values)
        if isinstance(results, list):  # torch takes no list from Python that has an absent tensor.
            return [torch.empty(0) if each is None else each for each in results]
        return results

    return kernel


@functools.cache
def _library(namespace: str) -> Any:
    return torch._C._dispatch_library("IMPL", namespace, "")


def _hook(name: str) -> None:
    """Before torch 2.9 a kernel cannot be taken out and called, so ours comes one key earlier."""
    _hooked.add(name)
    key, original = DispatchKey.BackendSelect, None
    if hasattr(torch._C, "_dispatch_get_computed_kernel_for_dispatch_key"):
        key = DispatchKey.CUDA
        original = torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, key).call_boxed
    elif torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        _library(name.partition("::")[0]).impl(name, key, _kernel_around(name, original), True)


def _hook_references(names: Any) -> None:
    for name in REFERENCES.keys() & set(names) - _hooked:
        is_defined = torch._C._dispatch_has_kernel(name)
        if is_defined and torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CUDA"):
            _hook(name)


def _hook_all() -> None:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    for name in {*names, _COPY} - {_NOT_FOR_PYTHON}:
        namespace, _, rest = name.partition("::")
        if namespace == "aten" and rest.partition(".")[0] not in _LEFT_ALONE and not _is_view(name):
            _hook(name)
    _hook_references(REFERENCES)
    # Benchmarks launch a kernel that only lets time pass.
    torch.cuda._sleep = Reference(lambda: None, ["cycles"]).around("_sleep", torch.cuda._sleep)

    # A library that is loaded later is met when one of its operators is first looked up.
    look_up = torch._ops._OpNamespace.__getattr__

    def look_up_and_hook(namespace: Any, operator: str) -> Any:
        found = look_up(namespace, operator)
        _hook_references([f"{namespace.name}::{operator}"])
        return found

    torch._ops._OpNamespace.__getattr__ = look_up_and_hook


def _is_view(name: str) -> bool:
    base, _, overload = name.partition(".")
    aliases = [each.alias_info for each in torch._C._get_schema(base, overload).returns]
    return any(alias and not alias.is_write for alias in aliases)


def install(after_import: dict[str, Callable[[Any], None]]) -> None:
    """A process that never uses the card pays nothing."""
    torch.cuda._lazy_call(_hook_all)
    if card.is_weightless():
        after_import["safetensors.torch"] = hollow.join
