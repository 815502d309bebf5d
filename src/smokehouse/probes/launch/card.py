"""The virtual card answers as the target would. The other launch probes run only if it does."""

from __future__ import annotations

from smokehouse.portable import machine
from smokehouse.probes.outcome import Account, CannotTell, Learned
from smokehouse.probes.start import uses_compat
from smokehouse.run.protocol import Device, Known


def run(known: Known) -> Account:
    card, driver = known.card, machine.ask_driver()
    if not card or [gpu.name for gpu in driver.gpus] != [card.name] * card.count:
        raise CannotTell(
            f"the virtual card does not answer: {driver.trouble or 'another one does'}."
        )
    text = (
        f"a virtual {driver.gpus[0]} of {card.memory / 2**30:.0f} GiB, with driver "
        f"{card.driver.version} for CUDA {driver.cuda_name}. "
        "It judges launches, and computes nothing."
    )
    device = Device(card.name, card.driver.version, driver.cuda_name)
    learned = Learned(virtual_card=device, uses_compat=uses_compat(known, driver))
    if known.compat and learned.uses_compat:
        text += f" The forward-compatible libraries {known.compat['version']} are used."
    return Account(text, learned)
