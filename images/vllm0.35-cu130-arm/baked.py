"""Point FlashInfer and Triton at what was baked, for the entrypoint and the probes."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

FOLDER = "/opt/baked"
HOOKS = "/etc/smokehouse/baked"
VARIABLE = "SMOKEHOUSE_BAKED"
CHOSEN = "SMOKEHOUSE_BAKED_FOLDER"  # which the hooks read


def with_baked(capabilities: Collection[int], environment: Mapping[str, str]) -> dict[str, str]:
    """Only if all the visible cards are of one architecture, and that one was baked."""
    folder = f"{FOLDER}/sm{max(capabilities, default=0)}"
    is_off = environment.get(VARIABLE, "").strip().lower() in ("0", "off", "false", "no")
    if is_off or len(set(capabilities)) != 1 or not Path(folder).is_dir():
        return dict(environment)
    search_path = os.pathsep.join(filter(None, (environment.get("PYTHONPATH"), HOOKS)))
    return {
        "TRITON_CACHE_MANAGER": "baked_triton:BakedFirst",
        **environment,
        CHOSEN: folder,
        "PYTHONPATH": search_path,
    }
