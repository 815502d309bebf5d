"""description.h: one card and its driver, as the C source reads them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_API = Path(__file__).with_name("api")


def rows_of(name: str) -> list[list[str]]:
    lines = (_API / name).read_text(encoding="utf-8").splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]


def driver_functions(cuda: int) -> dict[str, int]:
    """Those that a driver has, each with the CUDA that brought it."""
    return {name: int(since) for name, since in rows_of("driver.txt") if int(since) <= cuda}


def _attribute_lines(cuda: int) -> Iterator[str]:
    known: dict[str, list[str]] = {}
    for kind, name, number, since in rows_of("attributes.txt"):
        yield f"#define {kind.upper()}_{name} {number}"
        if int(since) <= cuda:
            known.setdefault(kind.upper(), []).append(f"(number) == {number}")
    for kind, tests in known.items():
        yield f"#define DRIVER_KNOWS_{kind}_ATTRIBUTE(number) ({' || '.join(tests)})"


def header_for(card: dict[str, Any]) -> str:
    attributes = (f"[DEVICE_{name}] = {{true, {n}}}" for name, n in card["attributes"].items())
    functions = []
    for variant, since in driver_functions(card["cuda"]).items():
        name = re.sub(r"_v\d$", "", variant)
        functions.append(f'{{"{name}", "{variant}", {since}}}')
    constants = {
        "CARD_NAME": json.dumps(card["name"]),
        "CARD_CAPABILITY": card["capability"],
        "CARD_MEMORY": f"{card['memory']}UL",
        "CARD_COUNT": card["count"],
        "CARD_HAS_NVLINK": int(card["nvlink"]),
        "CARD_ATTRIBUTES": ", ".join(attributes),
        "DRIVER_NAME": json.dumps(card["driver"]),
        "DRIVER_CUDA": card["cuda"],
        "DRIVER_PTX": card["ptx"],
        "DRIVER_FUNCTIONS": ", ".join(functions),
    }
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    return "\n".join([*lines, *_attribute_lines(card["cuda"]), ""])
