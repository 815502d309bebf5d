"""The probes of a run: one model on a virtual card, and nothing else."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.layout import (
    LAYOUT,
)
from smokehouse.smoke.plan import (
    DEADLINES,
    ON_VIRTUAL_CARD,
    PTX_DRIVERS,
    WEIGHTLESS,
    Plan,
    card_probe,
)

_WHOLE_LOG = 2**23  # bytes


def known_of_card(card: dict[str, Any]) -> dict[str, Any]:
    """What the probes need to know of a target that belongs to no matrix."""
    target = {"target": f"sm{card['capability']}", "capability": card["capability"], "card": card}
    return target | {"backend": None, "promised": (), "on_host": False, "ptx_drivers": PTX_DRIVERS}


def plan_for_serving(
    known: dict[str, Any],
    expect: dict[str, Any],
    attached: Mapping[str, Path],
    seconds: float | None,
) -> Plan:
    card = card_probe(gpus=expect["gpus"])
    model: dict[str, Any] = {"name": f"{ON_VIRTUAL_CARD}model", "module": WEIGHTLESS, "revision": 1}
    model |= {"expect": expect | {"on_virtual_card": True}}
    model |= {"needs": "virtual_card", "attached": attached}
    model |= {"log_bytes": _WHOLE_LOG, "longest": seconds}
    launch = {"rung": "launch", "deadline": DEADLINES["launch"]}
    return {
        "environment": LAYOUT["variables"]["offline"],
        "targets": {known["target"]: known},
        "probes": [card | launch, model | launch],
    }
