"""When a probe is made stricter, the passes that it gave before stop counting.

Add an entry here with each such change. A probe's revision is one more than its entries.
"""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from smokehouse.results.cells import Check


class Tightening(NamedTuple):
    checks: str  # a glob for their names
    voids: str | None = ""  # a pattern for the details of the passes in doubt; by default, all


TIGHTENINGS = (
    # Any error that mentioned soft-capping was taken for a refusal.
    Tightening("gemma2-*", r"^not promised, and refused: (?!.*not support)|ImportError"),
    # A part of vLLM that had moved was taken to be absent.
    Tightening("flash-attn-op", r"^this vLLM has no FlashAttention"),
    Tightening("triton-kernel", r"^this vLLM has no Triton"),
    Tightening("selector", r"^(?!.*with FlashAttention).*flash-attn"),
    # On a GPU it had no tokenizer, and made one kind of request. Its numbers were earned.
    Tightening("serving", None),
)


def _tightenings_of(check: str) -> list[Tightening]:
    return [each for each in TIGHTENINGS if fnmatchcase(check, each.checks)]


def revision_of(check: str) -> int:
    return 1 + len(_tightenings_of(check))


def is_outdated(check: Check) -> bool:
    since = _tightenings_of(check.name)[(check.revision or 1) - 1 :]
    return any(each.voids is not None and re.search(each.voids, check.detail) for each in since)
