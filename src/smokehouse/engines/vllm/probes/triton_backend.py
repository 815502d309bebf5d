"""vLLM's Triton attention backend imports, where it is promised."""

from __future__ import annotations

from smokehouse.engines.vllm.probes.installed_vllm import module, simulate
from smokehouse.probes.installed import require
from smokehouse.run.protocol import Known


def run(known: Known) -> str:
    simulate(known.capability)
    triton = require("triton")  # vLLM puts a placeholder in the place of a broken one
    backend = module("triton", "backends")
    return f"{backend.__name__} imports, with Triton {triton.__version__}."
