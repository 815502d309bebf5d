"""The card's log: what it accepted and computed, what it refused, and what it could not answer."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

VARIABLE = "SMOKEHOUSE_CARD_LOG"
WEIGHTLESS = "SMOKEHOUSE_CARD_WEIGHTLESS"  # See c/card/weightless.c.
FAULT = "fault"  # the rule of a kernel that was accepted, and went wrong as it ran
_WARMING_UP = "warming-up"
_COUNTER = struct.Struct("<Q")  # of launches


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
    kernels: list[Kernel]
    refusals: list[Refusal]  # those before the first gap
    gaps: list[Gap]
    executed: list[str]  # Triton's kernels
    by_reference: list[str]  # operators
    only_launched: list[str]  # operators and kernels whose results were not computed
    partly_compiled: Sequence[str] = ()  # FlashInfer's modules; see lazy/
    was_cut: bool = False  # in a warm-up that did not end


def short_module(name: str) -> str:
    """The name of one of FlashInfer's, without the types and sizes that fill a line."""
    return name.partition("_with_kv")[0]


def start_log(folder: Path) -> None:
    folder.mkdir()
    (folder / "events").touch()
    (folder / "launches").write_bytes(bytes(_COUNTER.size))


@contextlib.contextmanager
def warming_up(folder: Path) -> Iterator[None]:
    """The card may cut large grids short. That counts only if this ends in a failure."""
    (folder / _WARMING_UP).touch()
    yield
    (folder / _WARMING_UP).unlink()


def launches_in_warm_up(folder: Path) -> bytes:
    """It changes while a server that has not yet answered launches kernels."""
    return (folder / "launches").read_bytes() if (folder / _WARMING_UP).exists() else b""


def read_log(folder: Path) -> Log:
    (launches,) = _COUNTER.unpack((folder / "launches").read_bytes())
    log = Log(launches, [], [], [], [], [], [], [])
    lines = (folder / "events").read_text(encoding="utf-8", errors="replace").splitlines()
    is_warming_up = (folder / _WARMING_UP).exists()
    for line in dict.fromkeys(lines):
        event, *fields = line.split("\t")
        if event == "kernel":
            log.kernels.append(Kernel(*fields))
        elif event == "cut_in_warm_up":
            log.only_launched.extend(fields if is_warming_up else ())
            log = log._replace(was_cut=is_warming_up)
        elif event == "unimplemented":
            log.gaps.append(Gap(*fields))
        elif event in ("executed", "by_reference", "only_launched", "partly_compiled"):
            getattr(log, event).extend(fields)
        elif not log.gaps:
            what, rule, library, name, error, reason = fields
            kernel = Kernel(library, name)
            log.refusals.append(Refusal(what == "launch", rule, kernel, error, reason))
    return log
