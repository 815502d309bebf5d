"""Findings, their verdict, and reports that are kept. It imports little, so those come at once."""

import pickle
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from smokehouse.errors import Broken, SmokehouseError
from smokehouse.files import cache_folder, checksum_of, code_version, write_bytes
from smokehouse.verbose import cache_hit

Severity = Literal["error", "warning", "note"]
Verdict = Literal["clear", "broken", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
UNREAD, RUN = "unread", "run"
# The rules whose warnings say that something could not be established.
_RULES_OF_DOUBT = (UNREAD, RUN, "layout", "base")
_KEYS_OF_A_FINDING = ("rule", "severity", "package", "message", "fix", "targets")
SMALLEST_KEPT = 10**8  # bytes of wheels. A smaller stack is judged again at once.


class Guess(NamedTuple):
    """A pin that may mend a finding. It is called a fix only once it has been audited."""

    requirement: str  # A bare name stands for its release of the day of `since`.
    reason: str = ""  # as it follows the pin in a sentence
    since: str = ""  # a package

    def __str__(self) -> str:
        return f"try {self.requirement}{self.reason}. That is a guess."


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    package: str
    message: str
    fix: str
    targets: tuple[str, ...] = ()
    guess: Guess | None = None
    is_mended: bool = False  # whether its fix was tried, and worked
    involved: tuple[str, ...] = ()  # the packages whose code a failed run was in

    @classmethod
    def guessing(
        cls, rule: str, severity: Severity, package: str, message: str, fix: Guess | str
    ) -> "Finding":
        guess = fix if isinstance(fix, Guess) else None
        return cls(rule, severity, package, message, str(fix), guess=guess)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _KEYS_OF_A_FINDING}

    @property
    def prevents_clear(self) -> bool:
        is_doubt = self.rule in _RULES_OF_DOUBT and self.severity == "warning"
        return self.severity == "error" or is_doubt


def error_if(is_certain: object) -> Severity:
    return "error" if is_certain else "warning"


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    decisive = [finding for finding in findings if finding.prevents_clear]
    if any(finding.severity == "error" for finding in decisive):
        return "broken"
    return "unknown" if decisive else "clear"


def verdict_after(error: SmokehouseError) -> Verdict:
    return "broken" if isinstance(error, Broken) else "unknown"


@dataclass(frozen=True)
class Fix:
    """A change that was run."""

    command: str
    gpus: int
    outcome: str


@dataclass(frozen=True)
class Run:
    """A server on virtual cards. Its memory figures are those of one card."""

    outcome: str  # pass, fail or not-run
    card: str | None = None
    gpus: int | None = None
    driver: str | None = None
    backend: str | None = None
    dtype: str | None = None
    launches: int | None = None
    weights_bytes: int | None = None
    kv_cache_bytes: int | None = None
    margin_bytes: int | None = None  # how much less a real card may leave for that cache
    max_model_len: int | None = None  # the longest context that fits, with the margin taken off
    seconds: float | None = None
    log: str | None = None
    remarks: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    numbers: dict[str, Any] | None = None  # as in a check of the launch rung


@dataclass(frozen=True)
class Installed:
    name: str
    version: str
    pinned: bool  # whether the user named it


@dataclass(frozen=True)
class Cell:
    target: str
    verdict: Verdict
    backend: str | None  # the one that vLLM is expected to take unasked
    oldest_driver: str | None
    run: Run | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "run" or value}


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]
    cells: tuple[Cell, ...]
    verified: bool  # whether every wheel's hash was checked
    system_libraries: tuple[str, ...] = ()  # what the verdict takes from the base on trust
    # What `check` took its input to say.
    understood: Mapping[str, str] = field(default_factory=dict)
    packages: tuple[Installed, ...] = ()

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "findings": [finding.to_json() for finding in self.findings],
            "cells": [cell.to_json() for cell in self.cells],
            "verified": self.verified,
        }

    def __str__(self) -> str:
        lines = [f"{key}: {value}" for key, value in self.understood.items()]
        for finding in self.findings:
            lines.append(f"{finding.severity} ({finding.rule}) on {', '.join(finding.targets)}")
            lines += [f"  {finding.message}", f"  Fix: {finding.fix}"]
        for cell in self.cells:
            driver = f", driver {cell.oldest_driver} or later" if cell.oldest_driver else ""
            lines.append(f"{cell.target}: {cell.verdict}{driver}")
        return "\n".join(lines)


def entry_for(*inputs: object) -> Path:
    """Waivers end, and dates move, with the day."""
    ours = code_version("**/*.py", "**/*.toml", "**/*.txt")
    key = checksum_of(ours, datetime.now(UTC).date(), *inputs)
    return cache_folder() / "reports" / f"{key[:32]}.pickle"


def kept_report(entry: Path, seconds: float = 86_400) -> Report | None:
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
        if 0 <= time.time() - entry.stat().st_mtime < seconds:
            report: Report = pickle.loads(entry.read_bytes())
            cache_hit("the report")
            return report
    return None


def keep_report(entry: Path, report: Report, wheel_bytes: int) -> None:
    """What could not be read may be readable the next time."""
    is_settled = not any(finding.rule == UNREAD for finding in report.findings)
    if is_settled and wheel_bytes >= SMALLEST_KEPT:
        write_bytes(entry, pickle.dumps(report))
