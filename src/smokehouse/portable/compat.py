"""When NVIDIA's forward-compatible libraries take the place of the host's own.

The audit, the entrypoint and the probes all decide here, by a rule from hardware/compat.py.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

VARIABLE = "SMOKEHOUSE_COMPAT"
# Source: CUDA Compatibility, "Forward Compatibility". It admits a few RTX cards, and lists none.
_NOT_OF_A_DATA_CENTRE = re.compile(r"(?i)geforce|titan|quadro|[gr]tx(?!.*server)|^a?\d{4}$")
_FIRST_REACHED_BY_PTX = 110  # Wheels have little machine code for these, so the driver compiles.


def is_needed(rule: Mapping[str, Any], host_cuda: int, capability: int) -> bool:
    """Whether the host's driver is too old, and the libraries are newer."""
    is_too_old = host_cuda < rule["stack_cuda"] or capability >= _FIRST_REACHED_BY_PTX
    return bool(is_too_old and host_cuda < rule["cuda"])


def is_of_a_data_centre(card: str) -> bool:
    return not _NOT_OF_A_DATA_CENTRE.search(card)


def obstacle(rule: Mapping[str, Any], host_driver: str, card: str) -> str | None:
    """Why NVIDIA does not support this pair."""
    if not is_of_a_data_centre(card):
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
