"""The audit's report, as a cell's checks."""

from smokehouse.audit.findings import Report
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.results.builds import Audited
from smokehouse.results.cells import Check
from smokehouse.results.expectations import expectations_checksum


def audit_checks(report: Report, target: Target) -> list[Check]:
    findings = [finding for finding in report.findings if target.name in finding.targets]
    checks = [
        Check(
            rung="audit",
            name=finding.rule,
            outcome="fail" if finding.severity == "error" else "not-run",
            detail=finding.message,
            fix=finding.fix,
        )
        for finding in findings
        if finding.prevents_clear
    ]
    if checks:
        return checks
    cell = next(cell for cell in report.cells if cell.target == target.name)
    detail = "the wheels audit clear"
    detail += f", for driver {cell.oldest_driver} or later." if cell.oldest_driver else "."
    if findings:
        detail += f" `smokehouse audit` shows {len(findings)} warned of or waived."
    log = "\n".join(f"{f.severity} ({f.rule}): {f.message}" for f in findings)
    return [Check(rung="audit", name="audit", outcome="pass", detail=detail, log=log or None)]


def audits_of(stack: Stack, lock: Lock, report: Report) -> dict[str, Audited]:
    return {
        cell.target: Audited(
            asked=expectations_checksum(stack, lock, Target(cell.target)),
            backend=cell.backend,
            oldest_driver=cell.oldest_driver,
            wheels_verified=report.verified,
            checks=tuple(audit_checks(report, Target(cell.target))),
        )
        for cell in report.cells
    }
