"""When NVIDIA's forward-compatible libraries take the place of the host's own.

The audit, the entrypoint and the probes all decide here, by a rule from hardware/compat.py.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

VARIABLE = "SMOKEHOUSE_COMPAT"
# Source: CUDA Compatibility, "Forward Compatibility". It admits some workstation cards and lists
# none, and NVIDIA's own images accept all their brands. So on those the driver has the last word.
_FOR_CONSUMERS = re.compile(r"(?i)geforce|titan|gtx|(?<![a\d])[2-5]0[5-9]0")
_FIRST_REACHED_BY_PTX = 110  # Wheels have little machine code for these, so the driver compiles.


def is_needed(rule: Mapping[str, Any], host_cuda: int, capability: int) -> bool:
    """Whether the host's driver is too old, and the libraries are newer."""
    is_too_old = host_cuda < rule["stack_cuda"] or capability >= _FIRST_REACHED_BY_PTX
    return bool(is_too_old and host_cuda < rule["cuda"])


def is_for_consumers(card: str) -> bool:
    return bool(_FOR_CONSUMERS.search(card))


def obstacle(rule: Mapping[str, Any], host_driver: str, card: str) -> str | None:
    """Why NVIDIA does not support this pair."""
    if is_for_consumers(card):
        return f"NVIDIA supports forward compatibility on data-centre cards, and not on the {card}"
    *others, last = map(str, rule["branches"])
    if host_driver.partition(".")[0] not in (*others, last):
        return (
            f"NVIDIA supports the forward-compatible libraries {rule['version']} on drivers "
            f"{', '.join(others)} and {last}, and not on {host_driver or 'an unknown one'}"
        )
    return None


def with_libraries(rule: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    folders = filter(None, (rule["folder"], environment.get("LD_LIBRARY_PATH")))
    return {**environment, "LD_LIBRARY_PATH": os.pathsep.join(folders)}
