"""What a server does as it starts, only to be faster later. A probe may ask for less of it."""

from __future__ import annotations

import os
import re
from typing import Any


def thinned(sizes: list[int]) -> list[int]:
    """The largest of each doubling, in the order in which they came."""
    largest = {(size - 1).bit_length(): size for size in sorted(sizes)}
    return [size for size in sizes if size in largest.values()]


def _capture_fewer_graphs(module: Any) -> None:
    """vLLM has by then chosen its sizes for this card and this model."""
    finish = getattr(module.CompilationConfig, "post_init_cudagraph_sizes", None)
    if not (finish and os.environ.get("SMOKEHOUSE_FEWER_GRAPHS")):
        return

    def thin_and_finish(config: Any) -> Any:
        lists = [name for name in vars(config) if re.search(r"cudagraph_capture_\w*sizes$", name)]
        # Where it has a list for each kind of graph, the plain one is only their sum.
        for name in [name for name in lists if not name.startswith("cudagraph")] or lists:
            if sizes := getattr(config, name):
                setattr(config, name, thinned(sizes))
        return finish(config)

    module.CompilationConfig.post_init_cudagraph_sizes = thin_and_finish


def _forbid_tuning(module: Any) -> None:
    """It would compile each of an operator's kernels, to choose by times that mean nothing here."""
    if os.environ.get("SMOKEHOUSE_NO_TUNING"):
        module.AutoTuner.is_tuning_mode = property(lambda _: False, lambda *_: None)


AFTER_IMPORT = {
    "vllm.config.compilation": _capture_fewer_graphs,
    "flashinfer.autotuner": _forbid_tuning,
}
