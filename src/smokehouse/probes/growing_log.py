"""A log that a probe is still writing."""

from __future__ import annotations

from pathlib import Path

_MOST_AT_ONCE = 2**20  # bytes


class GrowingLog:
    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0

    def new_lines(self) -> str:
        """A line that is not yet whole is left for the next call."""
        with self._path.open("rb") as log:
            log.seek(self._read)
            text = log.read(_MOST_AT_ONCE)
        # A progress bar ends its lines with a carriage return.
        whole = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        is_endless_line = not whole and len(text) == _MOST_AT_ONCE
        self._read += len(text) if is_endless_line else whole
        return text[:whole].decode(errors="replace")
