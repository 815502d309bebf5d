"""description.h: one card and its driver, as the C source reads them."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

_API = Path(__file__).with_name("api")


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: int  # the newest that it runs, 13000 for 13.0
    ptx: int  # the newest that it compiles, 90 for 9.0


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    memory: int
    has_nvlink: bool
    attributes: Mapping[str, int]
    driver: Driver
    count: int = 1
    compat: Driver | None = None  # the forward-compatible libraries
    compat_folder: str = ""
    compat_status: str = "SUCCESS"  # what they answer on this card and driver


def rows_of(name: str) -> list[list[str]]:
    lines = (_API / name).read_text(encoding="utf-8").splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]


@functools.cache
def driver_functions(cuda: int) -> dict[str, int]:
    """Those that a driver has, each with the CUDA that brought it."""
    return {name: int(since) for name, since in rows_of("driver.txt") if int(since) <= cuda}


def _attribute_lines() -> Iterator[str]:
    known: dict[str, list[str]] = {}
    for kind, name, number, since in rows_of("attributes.txt"):
        yield f"#define {kind.upper()}_{name} {number}"
        known.setdefault(kind.upper(), []).append(f"(number) == {number} ? {since} :")
    for kind, cases in known.items():
        since = f"({' '.join(cases)} INT32_MAX)"
        yield f"#define DRIVER_KNOWS_{kind}_ATTRIBUTE(number) ({since} <= DRIVER_CUDA)"


def header_for(card: Card) -> str:
    attributes = (f"[DEVICE_{name}] = {{true, {n}}}" for name, n in card.attributes.items())
    compat = card.compat or card.driver
    functions = []
    for variant, since in driver_functions(max(card.driver.cuda, compat.cuda)).items():
        name = re.sub(r"_v\d$", "", variant)
        functions.append(f'{{"{name}", "{variant}", {since}}}')

    def in_use(key: str) -> str:
        values = (json.dumps(getattr(each, key)) for each in (compat, card.driver))
        return "(vg_uses_compat ? {} : {})".format(*values)

    constants = {
        "CARD_NAME": json.dumps(card.name),
        "CARD_CAPABILITY": card.capability,
        "CARD_MEMORY": f"{card.memory}UL",
        "CARD_COUNT": card.count,
        "CARD_HAS_NVLINK": int(card.has_nvlink),
        "CARD_ATTRIBUTES": ", ".join(attributes),
        "HOST_DRIVER_NAME": json.dumps(card.driver.version),
        "COMPAT_FOLDER": json.dumps(card.compat_folder),
        "COMPAT_STATUS": card.compat_status,
        "DRIVER_NAME": in_use("version"),
        "DRIVER_CUDA": in_use("cuda"),
        "DRIVER_PTX": in_use("ptx"),
        "DRIVER_FUNCTIONS": ", ".join(functions),
    }
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    return "\n".join([*lines, *_attribute_lines(), ""])
