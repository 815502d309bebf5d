"""Shortening what programs print, for a message."""

from __future__ import annotations

import re
import signal


def first_errors(output: str) -> str:
    """The lines of a compiler's output that say what is wrong."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    pattern = r"error\b|fatal|cannot find|not found|No such file"
    telling = [line for line in lines if len(line) < 400 and re.search(pattern, line, re.I)]
    return " ".join(list(dict.fromkeys(telling))[:3] or lines[-1:])[:600]


def death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of {signal.Signals(-status).name}"
