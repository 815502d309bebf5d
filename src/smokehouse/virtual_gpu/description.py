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


def _attribute_lines() -> Iterator[str]:
    known: dict[str, list[str]] = {}
    for kind, name, number, since in rows_of("attributes.txt"):
        yield f"#define {kind.upper()}_{name} {number}"
        known.setdefault(kind.upper(), []).append(f"(number) == {number} ? {since} :")
    for kind, cases in known.items():
        since = f"({' '.join(cases)} INT32_MAX)"
        yield f"#define DRIVER_KNOWS_{kind}_ATTRIBUTE(number) ({since} <= DRIVER_CUDA)"


def header_for(card: dict[str, Any]) -> str:
    attributes = (f"[DEVICE_{name}] = {{true, {n}}}" for name, n in card["attributes"].items())
    compat = card.get("compat") or {**card, "folder": "", "status": "SUCCESS"}
    functions = []
    for variant, since in driver_functions(max(card["cuda"], compat["cuda"])).items():
        name = re.sub(r"_v\d$", "", variant)
        functions.append(f'{{"{name}", "{variant}", {since}}}')

    def in_use(key: str) -> str:
        return f"(vg_uses_compat ? {json.dumps(compat[key])} : {json.dumps(card[key])})"

    constants = {
        "CARD_NAME": json.dumps(card["name"]),
        "CARD_CAPABILITY": card["capability"],
        "CARD_MEMORY": f"{card['memory']}UL",
        "CARD_COUNT": card["count"],
        "CARD_HAS_NVLINK": int(card["nvlink"]),
        "CARD_ATTRIBUTES": ", ".join(attributes),
        "HOST_DRIVER_NAME": json.dumps(card["driver"]),
        "COMPAT_FOLDER": json.dumps(compat["folder"]),
        "COMPAT_STATUS": compat["status"],
        "DRIVER_NAME": in_use("driver"),
        "DRIVER_CUDA": in_use("cuda"),
        "DRIVER_PTX": in_use("ptx"),
        "DRIVER_FUNCTIONS": ", ".join(functions),
    }
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    return "\n".join([*lines, *_attribute_lines(), ""])
