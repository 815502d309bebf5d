"""What vLLM's accounting on the virtual card says of a real card's memory."""

from collections.abc import Iterator
from typing import Any

from smokehouse.adhoc.run.trial import Trial
from smokehouse.audit.findings import Finding
from smokehouse.engines.vllm.probes.forward.startup import (
    GIB,
    OUTSIDE_THE_SHARE,
    Startup,
)
from smokehouse.engines.vllm.remedies import Setup

_SHARE = "--gpu-memory-utilization"


def longest_context(startup: Startup, gpus: int, config: dict[str, Any]) -> int | None:
    """That the cache holds, with the margin allowed for, and that the model has positions for."""
    fitting = startup.sure_tokens(gpus)
    positions = (config.get("text_config") or config).get("max_position_embeddings")
    limit = max(startup.context or 0, positions or 0)
    return min(fitting, limit) if fitting and limit else fitting


def warnings_of(trial: Trial, setup: Setup, card_bytes: int) -> Iterator[Finding]:
    """Of a run that passed."""
    if trial.check.limit:
        message = f"It is a narrow fit: {trial.check.limit}"
        yield Finding("memory", "warning", "vllm", message, "lower --max-model-len, or add cards.")
    spare = card_bytes * (1 - float(setup.arguments.get(_SHARE) or 0))
    if spare < OUTSIDE_THE_SHARE and not trial.startup.takes_all:
        yield Finding(
            "memory",
            "warning",
            "vllm",
            f"It is a narrow fit: {_SHARE} leaves {spare / GIB:.2f} GiB of the card, and the "
            f"driver's context and the CUDA graphs may take {OUTSIDE_THE_SHARE / GIB:g} GiB.",
            f"lower {_SHARE}.",
        )
