"""What really ran, asked of the process that ran it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import libraries
from smokehouse.portable.paths import module_name
from smokehouse.probes.outcome import CannotTell, Mismatch


def loaded_libraries() -> list[str]:
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    own = libraries("cpu") | libraries("cpu-avx512") | libraries("cpu-avx2")
    return sorted(_short_name(file) for file in own if f"/{file}" in mapped)


def _short_name(file: str) -> str:
    return module_name(file).rpartition(".")[2]


def check_library(loaded: list[str], target: str) -> str:
    """vLLM only warns when the library that it picked does not load."""
    if len(loaded) != 1:
        cause = f"vLLM loaded {' and '.join(loaded) or 'none'} of its CPU libraries."
        raise Mismatch(cause, "see the `extensions` check, and the warnings in this one's log.")
    for_avx2 = list(map(_short_name, libraries("cpu-avx2")))  # none in a build of one library
    if for_avx2 and (loaded[0] in for_avx2) != (target == "cpu-avx2"):
        raise CannotTell(f"vLLM loaded {loaded[0]}, which is not what the hosts of {target} load.")
    return loaded[0]


class Witness:
    """vLLM mixes this into its worker."""

    get_model: Any

    def smokehouse_report(self) -> dict[str, list[str]]:
        layers = self.get_model().modules()
        attending = (layer for layer in layers if hasattr(layer, "impl"))
        backends = {layer.attn_backend.get_name() for layer in attending}
        return {"backends": sorted(backends), "libraries": loaded_libraries()}
