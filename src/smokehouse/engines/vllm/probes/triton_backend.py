"""vLLM's Triton attention backend imports, where it is promised."""

from __future__ import annotations

from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import module, simulate
from smokehouse.probes.installed import require


def run(expect: dict[str, Any]) -> str:
    simulate(expect["capability"])
    triton = require("triton", "triton")  # vLLM puts a placeholder in the place of a broken one
    backend = module("triton", "backends")
    return f"{backend.__name__} imports, with Triton {triton.__version__}."
