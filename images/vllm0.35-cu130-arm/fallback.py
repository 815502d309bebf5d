"""When an image without nvcc steers vLLM from FlashInfer, for the entrypoint and the probes."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any


def is_off(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("0", "off", "false", "no")


def fallback_backend(
    rule: dict[str, Any] | None, capability: int, has_nvcc: bool, cuda_platform: Path | None
) -> str | None:
    """`cuda_platform` is vLLM's file that chooses a backend."""
    if not rule or capability not in rule["capabilities"]:
        return None
    if has_nvcc and not rule.get("despite_nvcc"):
        return None
    if is_off("SMOKEHOUSE_FALLBACK") or not (cuda_platform and cuda_platform.is_file()):
        return None
    backend = str(rule["backend"])
    # A vLLM that does not know it is too old to choose FlashInfer unasked.
    is_known = re.search(rf"\b{backend}\b", cuda_platform.read_text("utf-8", "replace"))
    return backend if is_known else None
