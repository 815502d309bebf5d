"""Which of a wheel's several builds of one library is the one that is loaded."""

import re
from collections.abc import Sequence

from smokehouse.audit.linkage import Binary
from smokehouse.hardware.systems import numbers

_FOR_A_CUDA = re.compile(r"cu(?:da)?_?(1\d)(\d)?(?!\d)")  # libbitsandbytes_cuda128.so
_FOR_A_CARD = re.compile(r"(?<![a-z])sm_?(\d{2,3})")  # sgl_kernel/sm90/common_ops.so


def cuda_of(binary: Binary) -> tuple[int, int | None] | None:
    """The major and the minor version that its path names."""
    found = _FOR_A_CUDA.search(binary.library.path)
    return (int(found[1]), int(found[2]) if found[2] else None) if found else None


def for_cuda(builds: Sequence[Binary], torch_cuda: str) -> list[Binary]:
    """Those for torch's CUDA, or else for the nearest release of its major version."""
    major, minor = (*numbers(torch_cuda), 0, 0)[:2]
    minors = {}
    for binary in builds:
        if (own := cuda_of(binary)) and own[0] == major:
            minors[binary] = own[1] or 0
    earlier = [each for each in minors.values() if each <= minor]
    best = max(earlier) if earlier else min(minors.values(), default=None)
    return [binary for binary in minors if minors[binary] == best]


def for_card(builds: Sequence[Binary], capability: int) -> list[Binary]:
    """Those named for the card, or else the newest that have code for it."""
    named = {}
    for binary in builds:
        if found := _FOR_A_CARD.search(binary.library.path):
            named[binary] = int(found[1])
    if capability in named.values():
        return [binary for binary in named if named[binary] == capability]
    running = [binary for binary in named if binary.runs_on(capability)]
    return [binary for binary in running if named[binary] == max(map(named.__getitem__, running))]
