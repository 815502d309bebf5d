"""An operator of torch's dispatcher, computed by its reference or by torch's CPU kernel."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from . import card, zeros
from .answering import REFERENCES, Fault, Unanswered, host_generator
from .views import on_host, tensors_in

# A card sums these in float32, and a CPU is slow at them in anything less.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "_addmm_activation")
# Their kernels assert what the CPU's raise: that an index is in range, or a condition holds.
_ASSERTING = (
    *("index", "_index_put", "gather", "scatter", "take", "put_", "embedding", "_embedding_bag"),
    *("nll_loss", "_assert_async", "multinomial", "repeat_interleave", "binary_cross_entropy"),
)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4:
        return value.float()
    if isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize < 4:
        return torch.float32
    return [_widened(each) for each in value] if isinstance(value, list) else value


class Operator:
    def __init__(self, name: str) -> None:
        namespace, _, rest = name.partition("::")
        self.base, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace), self.base)
        self.overload = getattr(packet, overload or "default")
        self._parameters = parameters = self.overload._schema.arguments
        self._names = [each.name for each in parameters]
        self._defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
        self.written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        self.outs = [p.name for p in parameters if p.name in self.written and p.kwarg_only]
        self.tags = self.overload.tags
        reference = REFERENCES.get(name)
        self._reference = reference and reference.compute_with(self._defaults)
        self._is_torchs = namespace == "aten"
        self.by_values = self._by_values if self._is_torchs else None

    def with_tensors(self, positional: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher gives Python a number where the operator has a tensor that wraps one."""
        arguments = list(positional)
        for i, (value, parameter) in enumerate(zip(positional, self._parameters)):
            if isinstance(value, (int, float, complex)) and isinstance(
                parameter.type, torch.TensorType
            ):
                others = list(tensors_in(positional))
                dtype = torch.result_type(others[-1], value) if others else None
                # Beside a whole tensor of floats it decides no type, and keeps its precision.
                if any(
                    each.dim() and each.dtype == dtype and dtype.is_floating_point
                    for each in others
                ):
                    dtype = torch.float64
                exact = torch.float64 if isinstance(value, float) else None
                arguments[i] = torch.tensor(value, dtype=exact, device="cpu").to(dtype=dtype)
        return tuple(arguments)

    def arguments_of(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self._names, positional)), **named}

    def _call(self, arguments: dict[str, Any]) -> Any:
        positional = [arguments[p.name] for p in self._parameters if not p.kwarg_only]
        named = {p.name: arguments[p.name] for p in self._parameters if p.kwarg_only}
        return self.overload(*positional, **named)

    def _call_in_float32(self, arguments: dict[str, Any]) -> Any:
        wide = {name: _widened(value) for name, value in arguments.items()}
        values = self._call(wide)
        for name in self.written:
            for own, computed in zip(tensors_in(arguments[name]), tensors_in(wide[name])):
                if computed is not own:
                    own.copy_(computed)
        return None if self.written else values

    def on_cpu(self, arguments: dict[str, Any]) -> Any:
        if self.base.rstrip("_") in _PRODUCTS:
            return self._call_in_float32(arguments)
        try:
            return self._call(arguments)
        except (RuntimeError, IndexError):  # The CPU lacks many forms in the narrow types.
            pass
        try:
            return self._call_in_float32(arguments)
        except NotImplementedError:
            raise Unanswered("torch has no such kernel for the CPU") from None
        except (RuntimeError, IndexError) as error:
            if not self.base.startswith(_ASSERTING):
                raise
            print(f"aten::{self.base}: Assertion `{error}` failed.", file=sys.stderr)
            raise Fault(card.ASSERT, f"its assertion fails: {error}") from None

    def _with_seed(self, arguments: dict[str, Any]) -> Any:
        """Some random operators take no generator, so the default one is lent to them."""
        state = torch.default_generator.get_state()
        torch.default_generator.set_state(host_generator(arguments.get("generator")).get_state())
        try:
            return self.on_cpu({**arguments, "generator": None})
        finally:
            torch.default_generator.set_state(state)

    def compute(self, arguments: dict[str, Any], results: Any) -> Any:
        if self._is_torchs and zeros.clears(self, arguments, results):
            return None
        if self._reference:
            return self._reference(arguments, results)
        if torch.Tag.nondeterministic_seeded in self.tags:
            return self._with_seed(arguments)
        return self.on_cpu(arguments)

    def _by_values(self, arguments: dict[str, Any]) -> Any:
        given = on_host(arguments, [])
        given |= {name: given[name].new_empty(0) for name in self.outs}
        values = self.compute(given, None)
        for name in self.outs:
            arguments[name].resize_(given[name].shape).copy_(given[name])
        if self.written:
            own = tuple(arguments[name] for name in self.written)
            return own if len(own) > 1 else own[0]
        device = next(each.device for each in tensors_in(arguments) if each.is_cuda)
        if isinstance(values, tuple):
            return tuple(_on_card(each, device) for each in values)
        return _on_card(values, device)


def _on_card(value: Any, device: Any) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
