"""The OpenAI server module imports, and so does the command that the image starts."""

from __future__ import annotations

import importlib.metadata

from smokehouse.engines.vllm.probes.installed_vllm import not_found, simulate, sources_of
from smokehouse.probes.installed import require
from smokehouse.run.protocol import Known


def run(known: Known) -> str:
    if not (servers := list(sources_of("server"))):
        raise not_found("server")
    servers += sources_of("serve-command")
    scripts = importlib.metadata.distribution("vllm").entry_points
    commands = [script.module for script in scripts if script.name == "vllm"]
    simulate(known.capability)
    for module in (*servers, *commands):
        require(module)
    return f"{servers[0]} imports."
