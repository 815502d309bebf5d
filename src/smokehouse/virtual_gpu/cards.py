"""The virtual cards, each described as JSON for build.py."""

import tomllib
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from smokehouse.hardware import cuda
from smokehouse.hardware.targets import Target, fold_spelling

_TABLE = tomllib.loads((files(__package__) / "cards.toml").read_text(encoding="utf-8"))
CARDS: dict[str, dict[str, Any]] = _TABLE["cards"]
MOST_CARDS = 16


def card_named(name: str) -> str | None:
    """By its short name, or by the one that nvidia-smi prints."""
    for product, card in CARDS.items():
        if fold_spelling(name) in map(
            fold_spelling, (product, card["name"], card.get("also", "?"))
        ):
            return product
    return None


def card_for(target: Target, names: Iterable[str] = ()) -> str | None:
    """The first card of the target that is named, or else its commonest."""
    candidates = (*filter(None, map(card_named, names)), *CARDS)
    return next((name for name in candidates if CARDS[name]["target"] == target.name), None)


def describe(product: str, driver: str, count: int = 1) -> dict[str, Any]:
    """A machine's cards, under a driver that may be a whole branch such as `580`."""
    card = CARDS[product]
    toolkit = cuda.toolkit_of_driver(driver) or "0.0"
    compiled = [int(isa) for isa, (first, _) in cuda.PTX_TOOLKITS.items() if first == toolkit]
    return {
        "product": product,
        "name": card["name"],
        "capability": Target(card["target"]).capability,
        "count": count,
        "nvlink": card.get("nvlink", False),
        "memory": round(card["memory"] * 1024) * 2**20,
        "attributes": _attributes(card),
        "driver": driver,
        "cuda": cuda.as_number(toolkit),
        "ptx": max(compiled, default=0),
    }


def _attributes(card: dict[str, Any]) -> dict[str, int]:
    capability = Target(card["target"]).capability
    multiprocessor = _TABLE["multiprocessor"][card["target"]]
    attributes: dict[str, int] = {}
    for first, values in _TABLE["from"].items():
        if capability >= int(first):
            attributes |= values
    return attributes | {
        "COMPUTE_CAPABILITY_MAJOR": capability // 10,
        "COMPUTE_CAPABILITY_MINOR": capability % 10,
        "MULTIPROCESSOR_COUNT": card["multiprocessors"],
        "L2_CACHE_SIZE": card["l2"] * 2**20,
        "MAX_THREADS_PER_MULTIPROCESSOR": multiprocessor["threads"],
        "MAX_BLOCKS_PER_MULTIPROCESSOR": multiprocessor["blocks"],
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": multiprocessor["shared-memory"] * 1024,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": cuda.shared_memory(capability),
    }
