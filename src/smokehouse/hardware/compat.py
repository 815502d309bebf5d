"""Which of NVIDIA's forward-compatible libraries a stack gets, and the rule for using them."""

import re
from collections.abc import Iterable
from typing import Any

from smokehouse.files import own_table
from smokehouse.hardware import cuda
from smokehouse.hardware.systems import numbers
from smokehouse.portable import compat

FOLDER = "/opt/compat/cuda-compat"
_BRANCHES: dict[str, list[int]] = own_table("hardware/cuda.toml")["compat"]


def version_for(drivers: Iterable[str]) -> str:
    """The newest of those that serve the most of a fleet's drivers."""
    branches = {numbers(driver)[0] for driver in drivers}
    return max(_BRANCHES, key=lambda each: (len(branches & {*_BRANCHES[each]}), numbers(each)))


def rule_for(version: str, stack_cuda: str | None, folder: str = FOLDER) -> dict[str, Any]:
    """`stack_cuda` is the release that the stack is built for, such as 13.0."""
    return {
        "version": version,
        "cuda": cuda.number_of_driver(version),
        "branches": _BRANCHES.get(version, [0]),
        "stack_cuda": cuda.as_number(stack_cuda or "0.0"),
        "folder": folder,
    }


def is_used(rule: dict[str, Any], driver: str, capability: int, cards: Iterable[str]) -> bool:
    """Whether the entrypoint takes the libraries on each of these cards."""
    if not compat.is_needed(rule, cuda.number_of_driver(driver), capability):
        return False
    return not any(compat.obstacle(rule, driver, card) for card in cards)


def is_of_a_workstation(card: str) -> bool:
    """NVIDIA supports the libraries on some of these, and does not say which."""
    is_rtx = re.search(r"(?i)quadro|rtx(?!.*server)|^a\d{4}$", card)
    return bool(is_rtx) and not compat.is_for_consumers(card)
