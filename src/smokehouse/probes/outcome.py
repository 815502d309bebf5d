"""How a probe ends, and the notes that it leaves on its way."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

from smokehouse.run.protocol import Account as Account
from smokehouse.run.protocol import Learned as Learned

FOLDER = "SMOKEHOUSE_PROBE_FOLDER"


class Mismatch(Exception):
    """The stack did not do what was expected. Raise it from the stack's own error, if any."""

    def __init__(self, text: str, fix: str | None = None, facts: Account | None = None) -> None:
        super().__init__(text)
        self.account = replace(facts or Account(), text=text, fix=fix)


class CannotTell(Exception):
    """Something that the probe needs is not here."""


def per_target() -> None:
    """Say that this probe's answer holds for its own target alone."""
    Path(os.environ[FOLDER], "asked").touch()


def mark(fact: Literal["has_own_weights", "counts"]) -> None:
    """Set this field of the probe's observation, however the probe ends."""
    Path(os.environ[FOLDER], fact).touch()


def doing(activity: str, is_brief: bool = False) -> None:
    """Leave word of the current step, in case the process dies or hangs in it.

    A brief one has a shorter deadline.
    """
    Path(os.environ[FOLDER], "brief").write_bytes(b"1" * is_brief)
    Path(os.environ[FOLDER], "doing").write_text(activity, encoding="utf-8")
