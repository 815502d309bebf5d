"""The OpenAI server module imports, and so does the command that the image starts."""

from __future__ import annotations

import importlib.metadata
from typing import Any

from .installed import files_of, module_name, require
from .outcome import Failed
from .simulated_gpu import simulate

_SERVER_FILES = (
    "vllm/entrypoints/openai/api_server.py",
    "vllm/entrypoints/launchers/api_server/entry.py",
    "vllm/entrypoints/cli/serve.py",
)


def run(expect: dict[str, Any]) -> str:
    files = files_of("vllm")
    servers = [module_name(file) for file in _SERVER_FILES if file in files]
    if not servers:
        raise Failed("the vLLM wheel has no OpenAI server.", "pin a wheel of a full build.")
    scripts = importlib.metadata.distribution("vllm").entry_points
    commands = [script.module for script in scripts if script.name == "vllm"]
    simulate(expect["capability"])
    for module in (*servers, *commands):
        require(module, "vllm")
    return f"{servers[0]} imports."
