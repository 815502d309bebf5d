"""What a server says of itself as it starts. The patterns are the `figures` of symptoms.toml."""

from __future__ import annotations

import re
from collections.abc import Mapping

from smokehouse.run.protocol import Startup

_OLD_NAMES = {"Flash Attention": "FLASH_ATTN", "Triton": "TRITON_ATTN"}


def read_startup(log: str, patterns: Mapping[str, str]) -> Startup:
    """Of several cards, the fullest counts."""
    found = {name: re.findall(pattern, log) for name, pattern in patterns.items()}
    weights = max(map(float, found["weights"]), default=None)
    cache = min(map(float, found["grown-cache"] or found["cache"]), default=None)
    tokens = context = None
    for length, times in found["concurrency"][:1]:
        context = int(length.replace(",", ""))
        tokens = int(context * float(times))
    backend = next(map("".join, reversed(found["backend"])), None)
    return Startup(
        backend=backend and _OLD_NAMES.get(backend, backend.upper().replace(" ", "_")),
        dtype=next(iter(found["dtype"]), None),
        weights=None if weights is None else int(weights * 2**30),
        cache=None if cache is None else int(cache * 2**30),
        tokens=next(map(int, found["fitting-context"]), tokens),
        context=context,
        step=next(map(int, found["step"]), None),
        tasks=next(reversed(found["tasks"]), None),
        takes_all=bool(found["takes-all"]),
    )
