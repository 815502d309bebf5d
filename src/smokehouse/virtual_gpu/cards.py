"""The virtual cards, each described for build.py."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from smokehouse.files import own_table
from smokehouse.hardware import cuda
from smokehouse.hardware.targets import Target, card_name, find_product, fold_spelling
from smokehouse.portable import compat
from smokehouse.virtual_gpu.description import Card, Driver

_TABLE = own_table("virtual_gpu/cards.toml")
CARDS: dict[str, dict[str, Any]] = _TABLE["cards"]
MOST_CARDS = 16
_OF_A_BOARD = re.compile(r"sxm\d?|pcie|hbm\d?e?|gpu|mega|shared|blackwell|server|edition")


def card_named(name: str) -> str | None:
    """By any name of it, or of a card that differs from it in nothing but its board."""
    name = card_name(name)
    name = _TABLE["also-called"].get(fold_spelling(name), name)
    for product, card in CARDS.items():
        if fold_spelling(name) in map(fold_spelling, (product, card["name"])):
            return product
    words = [word for word in re.split(r"[\s_-]+", name.lower()) if not _OF_A_BOARD.fullmatch(word)]
    sizes = [int(word[:-2]) for word in words if re.fullmatch(r"\d+gb", word)]
    family = fold_spelling("".join(word for word in words if not re.fullmatch(r"\d+gb", word)))
    for product, card in CARDS.items():
        has_the_memory = all(0.9 * size <= card["memory"] <= size for size in sizes)
        if product.partition("-")[0] == family and has_the_memory:
            return product
    return None


def card_for(target: Target, names: Iterable[str] = ()) -> str | None:
    """The first card of the target that is named, or else its commonest."""
    candidates = (*filter(None, map(card_named, names)), *CARDS)
    return next((name for name in candidates if CARDS[name]["target"] == target.name), None)


def names_of_cards(target: Target, names: Iterable[str]) -> list[str]:
    """Those of a target, as the driver gives them. An architecture stands for its commonest."""
    cards = []
    for name in [name for name in names if find_product(name) == target] or [target.name]:
        product = card_for(target) if fold_spelling(name) == target.name else card_named(name)
        cards.append(CARDS[product]["name"] if product else name)
    return cards


def _driver(version: str) -> Driver:
    rows = cuda.PTX_TOOLKITS.items()
    compiled = [int(isa) for isa, (_, first) in rows if not cuda.is_older(version, first)]
    return Driver(version, cuda.number_of_driver(version), max(compiled, default=0))


def describe(
    product: str, driver: str, count: int = 1, compat_rule: Mapping[str, Any] | None = None
) -> Card:
    """A machine's cards, under a driver that may be a whole branch such as `580`."""
    row = CARDS[product]
    card = Card(
        name=row["name"],
        capability=Target(row["target"]).capability,
        memory=round(row["memory"] * 1024) * 2**20,
        has_nvlink=row.get("nvlink", False),
        attributes=_attributes(row),
        driver=_driver(driver),
        count=count,
    )
    if not compat_rule:
        return card
    return replace(
        card,
        compat=_driver(compat_rule["version"]),
        compat_folder=compat_rule["folder"],
        compat_status=_status_with_compat(compat_rule, driver, card.name),
    )


def _status_with_compat(rule: Mapping[str, Any], driver: str, card: str) -> str:
    """Source: CUDA Compatibility, "Check for Compatibility Support"."""
    if compat.is_for_consumers(card):
        return "COMPAT_NOT_SUPPORTED_ON_DEVICE"
    return "SYSTEM_DRIVER_MISMATCH" if compat.obstacle(rule, driver, card) else "SUCCESS"


def _attributes(card: dict[str, Any]) -> dict[str, int]:
    capability = Target(card["target"]).capability
    multiprocessor = _TABLE["multiprocessor"][card["target"]]
    attributes: dict[str, int] = {}
    for first, values in _TABLE["from"].items():
        if capability >= int(first):
            attributes |= values
    attributes |= _TABLE["hosts"].get(card.get("host"), {})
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
