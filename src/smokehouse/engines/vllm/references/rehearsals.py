"""What a server does as it starts, only to be faster later. A probe may ask for less of it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from typing import Any


def _if_a_probe_asks(change: Callable[[Any], None]) -> Callable[[Any], None]:
    def after_import(module: Any) -> None:
        if os.environ.get("SMOKEHOUSE_SKIPS_REHEARSALS"):
            change(module)

    return after_import


def thinned(sizes: list[int]) -> list[int]:
    """The largest of each doubling, in the order in which they came."""
    largest = {(size - 1).bit_length(): size for size in sorted(sizes)}
    return [size for size in sizes if size in largest.values()]


def _with_fewer_graphs(choose_sizes: Callable[[Any], None], config: Any) -> None:
    """vLLM chooses its sizes, and is then given some of them as a user would give them."""
    graphs = config.compilation_config
    lists = [name for name in vars(graphs) if re.search(r"cudagraph_capture_\w*sizes$", name)]
    were_chosen = any(getattr(graphs, name) for name in (*lists, "compile_sizes"))
    choose_sizes(config)
    if were_chosen or not getattr(graphs, "max_cudagraph_capture_size", 0):
        return
    if by_kind := [name for name in lists if name != "cudagraph_capture_sizes"]:
        graphs.cudagraph_capture_sizes = graphs.max_cudagraph_capture_size = None
    for name in by_kind or lists:
        if sizes := getattr(graphs, name):
            setattr(graphs, name, thinned(sizes))
    choose_sizes(config)


@_if_a_probe_asks
def _capture_fewer_graphs(module: Any) -> None:
    if choose := getattr(module.VllmConfig, "_set_cudagraph_sizes", None):
        module.VllmConfig._set_cudagraph_sizes = lambda config: _with_fewer_graphs(choose, config)


@_if_a_probe_asks
def _forbid_tuning(module: Any) -> None:
    """It would compile each of an operator's kernels, to choose by times that mean nothing here."""
    module.AutoTuner.is_tuning_mode = property(lambda _: False, lambda *_: None)


@_if_a_probe_asks
def _take_the_first_setting(module: Any) -> None:
    """Triton would do the same with a kernel's settings. The first that fits the card is taken."""
    list_settings, measure = module.Autotuner.prune_configs, module.Autotuner._bench

    def begin(tuner: Any, *positional: Any, **named: Any) -> Any:
        tuner.smokehouse_times = None
        return list_settings(tuner, *positional, **named)

    def measure_until_one_fits(tuner: Any, /, *positional: Any, **named: Any) -> Any:
        if (times := getattr(tuner, "smokehouse_times", None)) is not None:
            return times  # Of equal times, Triton takes the first.
        times = measure(tuner, *positional, **named)
        if times not in (math.inf, [math.inf] * 3):
            tuner.smokehouse_times = times
        return times

    module.Autotuner.prune_configs, module.Autotuner._bench = begin, measure_until_one_fits


@_if_a_probe_asks
def _compile_one_variant_ahead(module: Any) -> None:
    """Triton compiles any other when it is launched. One still shows that the source compiles."""
    kernel = getattr(module, "VllmTritonJitKernel", None)
    if compile_all := getattr(kernel, "compile_many", None):
        module.VllmTritonJitKernel.compile_many = lambda own, keys: compile_all(own, [*keys][:1])


AFTER_IMPORT = {
    "triton.runtime.autotuner": _take_the_first_setting,
    "vllm.model_executor.warmup.jit_warmup_triton_helper": _compile_one_variant_ahead,
    "vllm.config.vllm": _capture_fewer_graphs,
    "flashinfer.autotuner": _forbid_tuning,
}
