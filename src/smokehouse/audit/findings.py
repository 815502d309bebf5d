"""Findings, and the verdict that they add up to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
Verdict = Literal["clear", "broken", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
UNREAD = "unread"  # the rule of a finding that says what could not be read


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    package: str
    message: str
    fix: str
    targets: tuple[str, ...] = ()


def error_if(is_certain: object) -> Severity:
    return "error" if is_certain else "warning"


def some(items: Sequence[object], most: int = 3) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    findings = list(findings)
    if any(finding.severity == "error" for finding in findings):
        return "broken"
    return "unknown" if any(finding.rule == UNREAD for finding in findings) else "clear"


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
    understood: Mapping[str, str] = field(
        default_factory=dict
    )  # what `check` took its input to say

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
