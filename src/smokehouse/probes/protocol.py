"""What the probes and the host must agree on, so that a skipped probe is told from a lost one."""

from __future__ import annotations

from typing import Any

MARKER = "smokehouse-probe: "  # before each answer
HEADER = "smokehouse-job: "  # before a Job's first line


def is_wanted(probe: dict[str, Any], found: dict[str, Any]) -> bool:
    """Which backend is the default is known only once vLLM's selector has been asked."""
    if found["target"] not in probe.get("targets", [found["target"]]):
        return False
    if probe.get("needs") and probe["needs"] not in found:  # what an earlier probe finds
        return False
    if probe["rung"] == "launch" and "hardware" in found:  # A real card stands in for it.
        return False
    used = {found["backend"], *found["promised"], *found.get("also_uses", ())}
    if probe.get("with") and not used.intersection(probe["with"]):
        return False
    return not (probe.get("unless_default") and probe["unless_default"] == found["backend"])
