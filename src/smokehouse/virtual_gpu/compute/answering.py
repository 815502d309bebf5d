"""One call of a compiled operator: its launches are judged, and a reference gives its numbers."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from . import card
from .views import on_host, write

Compute = Callable[[dict[str, Any], Any], Any]  # from arguments and results to the results' values


class Unanswered(Exception):
    """The reference does not cover this form of the call."""


class Fault(Exception):
    """What would stop the kernel on a real card."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def require_within(
    indices: Tensor, size: int, what: str, status: int = card.ILLEGAL_ADDRESS
) -> None:
    if indices.numel():
        least, most = map(int, indices.long().aminmax())
        if least < 0 or most >= size:
            raise Fault(status, f"it is given {what} {least if least < 0 else most}, of {size}")


_FRAMES = torch._C._dynamo.eval_frame


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hidden from torch.compile. Its own decorator would add frames of torch's to every error."""

    def call(*positional: Any, **named: Any) -> Any:
        tracer = _FRAMES.set_eval_frame(None)
        try:
            return function(*positional, **named)
        finally:
            _FRAMES.set_eval_frame(tracer)

    if hasattr(_FRAMES, "skip_code"):  # before torch 2.7
        _FRAMES.skip_code(call.__code__)
    else:
        skip = _FRAMES._FrameAction.SKIP
        _FRAMES.set_code_exec_strategy(call.__code__, _FRAMES._FrameExecStrategy(skip, skip))
    return functools.wraps(function)(call)


@contextlib.contextmanager
def _computing(name: str, in_inference_mode: bool = True) -> Iterator[None]:
    """A reference's own failure is never the program's: the operator was then only launched."""
    try:
        # The program's modes, such as a default device, are not for these tensors.
        mode = torch._C._InferenceMode(True) if in_inference_mode else torch.no_grad()
        with torch._C.DisableTorchFunction(), mode:
            yield
        card.log_work("by_reference", name)
    except Fault as fault:
        card.raise_fault(fault.status, name, str(fault))
    except Exception as error:  # noqa: BLE001 - whatever torch raises
        card.log_work("only_launched", f"{name} ({error})")


def _submit(name: str, compute: Compute, arguments: dict[str, Any], results: Any) -> None:
    views: list[Tensor] = []
    with torch._C.DisableTorchFunction(), torch._C._InferenceMode(True):
        given, places = on_host(arguments, views), on_host(results, views)

    def work(addresses: Collection[int] = ()) -> None:
        with _computing(name):
            if not all(card.is_allocated(address, 1) for address in addresses):
                raise Fault(card.ILLEGAL_ADDRESS, "a graph replays it on memory that was freed")
            write(places, compute(given, places))

    stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
    if card.is_capturing(stream):
        # Only its start tells, since a cache may reach into addresses that are not yet mapped.
        starts = [v.data_ptr() for v in views if card.is_allocated(v.data_ptr(), 1)]
        card.capture(stream, untraced(lambda: work(starts)))
    else:
        work()


def answer(
    name: str,
    launch: Callable[[], Any],
    compute: Compute,
    arguments: dict[str, Any],
    by_values: Callable[[dict[str, Any]], Any] | None = None,
) -> Any:
    """`by_values` makes the results of an operator that reads the card to learn their shapes."""
    card.begin_answer()
    try:
        results, failure = launch(), None
    except Exception as error:  # noqa: BLE001 - It is raised below, unless the zeros caused it.
        results, failure = None, error
    finally:
        deeds = card.end_answer()
    if failure and deeds & card.WAS_REFUSED:
        raise failure
    if deeds & card.HAS_READ and by_values:
        with _computing(name, torch.is_inference_mode_enabled()):  # The program gets these tensors.
            results, failure = by_values(arguments), None
    elif deeds & card.HAD_WORK and not failure:
        _submit(name, compute, arguments, results)
    if failure:
        raise failure
    return results


class Reference:
    """A function in plain torch, whose parameters are named as the operator's are.

    It writes to the tensors that the operator writes to, and returns the values of the others. If
    it has a parameter `results`, it gets those that the operator allocated. An argument that it
    does not name must be unset or have its default, unless it is one of those that it ignores.
    """

    def __init__(self, function: Callable[..., Any], ignores: Collection[str] = ()) -> None:
        self._function, self._ignores = function, ignores
        self._parameters = inspect.signature(function).parameters

    def compute_with(self, defaults: Mapping[str, Any]) -> Compute:
        def compute(arguments: dict[str, Any], results: Any) -> Any:
            ignored = arguments if "*" in self._ignores else self._ignores
            for name in arguments.keys() - self._parameters.keys() - set(ignored):
                value = arguments[name]
                if isinstance(value, Tensor) or (value and value != defaults.get(name)):
                    raise Unanswered(f"no reference takes its `{name}`")
            known = {**arguments, "results": results}
            return self._function(**{n: known[n] for n in self._parameters if n in known})

        return compute

    def around(self, name: str, entry: Callable[..., Any]) -> Callable[..., Any]:
        """For an entry point in Python, which torch's dispatcher does not see."""
        parameters = inspect.signature(entry).parameters
        defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        compute = self.compute_with(defaults)

        @untraced
        @functools.wraps(entry)
        def answered(*positional: Any, **named: Any) -> Any:
            launch = functools.partial(entry, *positional, **named)
            if card.is_answered():
                return launch()
            arguments = {**defaults, **dict(zip(parameters, positional)), **named}
            return answer(name, launch, compute, arguments)

        return answered


REFERENCES: dict[str, Reference] = {}  # by the names of torch's dispatcher


def reference(*names: str, ignores: str = "") -> Callable[[Callable[..., Any]], Any]:
    """`ignores` lists the arguments that steer only how a kernel divides its work."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REFERENCES.update(dict.fromkeys(names, Reference(function, ignores.split())))
        return function

    return register


def host_generator(generator: Any) -> Any:
    """As repeatable as the card's, whose position the launch has moved. Its draws are others."""
    generator = generator or torch.cuda.default_generators[torch._C._cuda_getDevice()]
    # A graph moves the position once for all of its nodes.
    position = (generator.initial_seed(), generator.get_offset(), card.replayed_node.get())
    return torch.Generator("cpu").manual_seed(hash(position))
