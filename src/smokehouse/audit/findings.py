"""Findings, and the verdict that they add up to."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from smokehouse.errors import Broken, SmokehouseError

Severity = Literal["error", "warning", "note"]
Verdict = Literal["clear", "broken", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
UNREAD = "unread"
# The rules whose warnings say that something could not be established.
_RULES_OF_DOUBT = (UNREAD, "layout", "base")


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    package: str
    message: str
    fix: str
    targets: tuple[str, ...] = ()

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
class Cell:
    target: str
    verdict: Verdict
    backend: str | None  # the one that vLLM is expected to take unasked
    oldest_driver: str | None


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]
    cells: tuple[Cell, ...]
    verified: bool  # whether every wheel's hash was checked
    system_libraries: tuple[str, ...] = ()  # what the verdict takes from the base on trust
    # What `check` took its input to say.
    understood: Mapping[str, str] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "findings": list(map(asdict, self.findings)),
            "cells": list(map(asdict, self.cells)),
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
