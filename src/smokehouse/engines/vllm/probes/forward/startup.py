"""What a server says of itself as it starts. Its memory figures are those of one card."""

from __future__ import annotations

import re
from typing import NamedTuple

GIB = 2**30
# What a real card spends, within vLLM's share, on things that the virtual one does not have:
# libraries' workspaces and the kernels' code, and NCCL's buffers. docs/figures.md has the basis.
UNSEEN, UNSEEN_WITH_NCCL = GIB // 2, 2 * GIB
# What it spends outside that share: the driver's context, and the CUDA graphs themselves. A cache
# that grows after the warm-up takes the whole card, and so loses this too.
OUTSIDE_THE_SHARE = GIB

_WEIGHTS = r"(?:Model loading|Loading model weights) took ([\d.]+) ?Gi?B"
_CACHE = r"(?:Available KV cache memory:|reserved for KV Cache is) (-?[\d.]+) ?GiB"
_GROWN = r"Extended KV cache to \d+ blocks \(([\d.]+) GiB"
_CONCURRENCY = r"Maximum concurrency for ([\d,]+) tokens per request: ([\d.]+)x"
_ESTIMATE = r"(?:estimated maximum model length is |can be stored in KV cache \()(\d+)"
_DTYPE = r"\bdtype=torch\.(\w+), max_seq_len"
_STEP = r"max_num_batched_tokens=(\d+)"
_BACKEND = (
    r"Using (?:\w+\.)?([A-Z_]{6,}) (?:attention )?backend(?! for)"
    r"|Using (Flash ?\w+|Triton(?: MLA)?|FlexAttention|XFormers|Cutlass MLA) backend(?: on V1|\.)"
    r"|attention \|.*?\| (\w+)"
)
_OLD_NAMES = {"Flash Attention": "FLASH_ATTN", "Triton": "TRITON_ATTN"}


class Startup(NamedTuple):
    backend: str | None  # in vLLM's spelling
    dtype: str | None
    weights: int | None  # in bytes
    cache: int | None  # the bytes that are left for the KV cache; below 0 if it lacks some
    tokens: int | None  # the longest context that this cache holds
    context: int | None  # the longest that the server takes
    step: int | None  # the most tokens that it takes at once
    takes_all: bool  # whether the cache grows into all that is free

    def margin(self, cards: int) -> int:
        """How many bytes less a real card may leave for the cache."""
        return (UNSEEN if cards == 1 else UNSEEN_WITH_NCCL) + OUTSIDE_THE_SHARE * self.takes_all

    def sure_tokens(self, cards: int) -> int | None:
        """The longest context, with the margin taken off."""
        lost = self.margin(cards)
        if not self.cache or self.cache <= lost:
            return None if self.cache is None else 0
        return self.tokens and int(self.tokens * (1 - lost / self.cache))


def read_startup(log: str) -> Startup:
    """Of several cards, the fullest counts."""
    weights = max(map(float, re.findall(_WEIGHTS, log)), default=None)
    cache = min(map(float, re.findall(_GROWN, log) or re.findall(_CACHE, log)), default=None)
    tokens = context = None
    if found := re.search(_CONCURRENCY, log):
        context = int(found[1].replace(",", ""))
        tokens = int(context * float(found[2]))
    if found := re.search(_ESTIMATE, log):
        tokens = int(found[1])
    backend = next(map("".join, reversed(re.findall(_BACKEND, log))), None)
    dtype, step = re.search(_DTYPE, log), re.search(_STEP, log)
    return Startup(
        backend=backend and _OLD_NAMES.get(backend, backend.upper().replace(" ", "_")),
        dtype=dtype[1] if dtype else None,
        weights=None if weights is None else int(weights * GIB),
        cache=None if cache is None else int(cache * GIB),
        tokens=tokens,
        context=context,
        step=int(step[1]) if step else None,
        takes_all="extensible" in log.lower(),
    )
