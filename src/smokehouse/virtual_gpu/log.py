"""The card's log: what it accepted, what it refused, and what it could not answer."""

from __future__ import annotations

import struct
import time
from pathlib import Path
from typing import NamedTuple

VARIABLE = "SMOKEHOUSE_CARD_LOG"
_COUNTERS = struct.Struct("<QQQ")  # the first three fields of Log


class Kernel(NamedTuple):
    library: str
    name: str


class Refusal(NamedTuple):
    is_launch: bool  # Work was lost, where another refusal may only answer a question.
    rule: str
    kernel: Kernel  # Either part may be empty.
    error: str  # in the driver's words
    reason: str


class Gap(NamedTuple):
    """A call that the card does not implement. Whatever follows it proves nothing."""

    caller: str
    call: str


class Log(NamedTuple):
    launches: int
    idle_seconds: int  # since the last launch
    launches_at_reading: int  # when the host last read the card's memory; 0 if it never did
    kernels: list[Kernel]
    refusals: list[Refusal]  # those before the first gap
    gaps: list[Gap]
    invented: list[str]  # the kernels whose result the card made up


def start_log(folder: Path) -> None:
    folder.mkdir()
    (folder / "events").touch()
    (folder / "launches").write_bytes(bytes(_COUNTERS.size))


def read_log(folder: Path) -> Log:
    launches, last_launch, at_reading = _COUNTERS.unpack((folder / "launches").read_bytes())
    log = Log(launches, int(time.time()) - last_launch, at_reading, [], [], [], [])
    lines = (folder / "events").read_text(encoding="utf-8", errors="replace").splitlines()
    for line in dict.fromkeys(lines):
        event, *fields = line.split("\t")
        if event == "kernel":
            log.kernels.append(Kernel(*fields))
        elif event == "unimplemented":
            log.gaps.append(Gap(*fields))
        elif event == "invented":
            log.invented.extend(fields)
        elif not log.gaps:
            what, rule, library, name, error, reason = fields
            kernel = Kernel(library, name)
            log.refusals.append(Refusal(what == "launch", rule, kernel, error, reason))
    return log
