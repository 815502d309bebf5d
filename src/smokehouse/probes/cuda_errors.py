"""A fix for each way in which a card, real or virtual, refuses work."""

from __future__ import annotations

import re
from typing import Any

LACK_OF_MEMORY = re.compile(r"out of memory|KV cache is needed|in KV cache|for the cache blocks")
_ANOTHER_BACKEND = "choose another backend or dtype for {target}"
_REPORT = "This is a fault of {wheel}: report it there, and pin another release of it"
# By the rules of the virtual card.
_FIXES = {
    "image": "pin a build of {wheel} that has code for {target}, or take that out of `targets`.",
    "ptx": (
        "run {driver} on {target}, and say so in the stack's `driver`; or pin a build of {wheel} "
        "that has machine code for {target}."
    ),
    "driver": (
        "run a newer driver, and say so in the stack's `driver`; or pin builds for its CUDA. "
        "On a data-centre card, try `compat`."
    ),
    "shared-memory": f"{_ANOTHER_BACKEND}. This kernel is made for a card with more shared memory.",
    "registers": f"{_ANOTHER_BACKEND}, or pin another release of {{wheel}}.",
    "cluster": f"{_ANOTHER_BACKEND}. This kernel is made for another card.",
    "feature": f"{_ANOTHER_BACKEND}. This kernel is made for a newer card.",
    "type": "use a dtype or a quantization that {target} has, or take it out of `targets`.",
    "memory": "use a card with more memory, or ask for less of it.",
    "capture": "choose another backend, or serve without CUDA graphs.",
    "opt-in": f"{_REPORT}.",
    "threads": f"{_REPORT}.",
    "grid": f"{_REPORT}.",
}
# How a real card's refusals read, and Triton's own check of the same limits.
_RULES = {
    r"no kernel image is available|CUBLAS_STATUS_ARCH_MISMATCH": "image",
    r"PTX was compiled with an unsupported toolchain": "ptx",
    r"driver version is insufficient|driver on your system is too old": "driver",
    r"device kernel image is invalid|undefined symbol: cu[A-Z]": "driver",
    r"out of resource: shared memory": "shared-memory",
    r"too many resources requested for launch": "registers",
    r"cluster misconfiguration": "cluster",
    r"CUBLAS_STATUS_NOT_SUPPORTED": "type",
    r"not permitted when stream is capturing|previous error during capture": "capture",
    r"invalid configuration argument": "grid",
}
_ANY_CUDA_ERROR = (
    "find the kernel by running again with CUDA_LAUNCH_BLOCKING=1 in the stack's `env`; then "
    "choose another backend or dtype, or pin another release of the wheel that has it."
)


def fix_for_rule(rule: str, reason: str, wheel: str | None, expect: dict[str, Any]) -> str:
    driver = "a newer driver"
    if ptx := re.search(r"only PTX (\d+)\.(\d)", reason):
        needed = expect.get("ptx_drivers", {}).get(ptx[1] + ptx[2])
        driver = f"driver {needed} or later" if needed else driver
    return _FIXES[rule].format(
        wheel=wheel or "the package that has this kernel",
        target=expect.get("target", "this target"),
        driver=driver,
    )


def fix_for_error(text: str) -> str | None:
    """None if the text is no error of CUDA's."""
    for pattern, rule in _RULES.items():
        if re.search(pattern, text):
            return fix_for_rule(rule, "", None, {})
    return _ANY_CUDA_ERROR if re.search(r"CUDA error|Triton Error \[CUDA", text) else None
