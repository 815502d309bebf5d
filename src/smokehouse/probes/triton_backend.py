"""vLLM's Triton attention backend imports, where it is promised."""

from __future__ import annotations

from typing import Any

from .installed import require
from .simulated_gpu import simulate

BACKEND = "vllm.v1.attention.backends.triton_attn"


def run(expect: dict[str, Any]) -> str:
    simulate(expect["capability"])
    triton = require("triton", "triton")  # vLLM puts a placeholder in the place of a broken one
    require(BACKEND, "vllm")
    return f"{BACKEND} imports, with Triton {triton.__version__}."
