"""The virtual card answers as the target would. The other launch probes run only if it does."""

from __future__ import annotations

from typing import Any

from .. import machine
from ..outcome import NotRun, Seen
from ..start import uses_compat


def run(expect: dict[str, Any]) -> Seen:
    card, driver = expect["card"], machine.ask_driver()
    if [gpu.name for gpu in driver.gpus] != [card["name"]] * expect.get("gpus", 1):
        raise NotRun(f"the virtual card does not answer: {driver.trouble or 'another one does'}.")
    detail = (
        f"a virtual {driver.gpus[0]} of {card['memory'] / 2**30:.0f} GiB, with driver "
        f"{card['driver']} for CUDA {driver.cuda_name}. It judges launches, and computes nothing."
    )
    if reason := expect.get("not_isolated"):
        detail += f" The network is not cut off, since {reason}."
    found = {"uses_compat": True} if uses_compat(expect, driver) else {}
    if found:
        detail += f" The forward-compatible libraries {expect['compat']['version']} are used."
    described = {"name": card["name"], "driver": card["driver"], "cuda": driver.cuda_name}
    return Seen(detail, {"virtual_card": described, **found})
