"""What the matrix and the lock ask of a cell, and the audit's report as that cell's checks."""

import hashlib
import json

from smokehouse.audit.findings import Report
from smokehouse.hardware.targets import Target
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.results.builds import Audited
from smokehouse.results.cells import Check


def expectations_checksum(stack: Stack, lock: Lock, target: Target) -> str:
    def applies(targets: list[str]) -> bool:
        return not targets or target.name in targets

    asked = {
        "lock": lock.checksum,
        "cuda": stack.cuda,
        "env": stack.env,
        "promised": sorted(stack.promised_on(target)),
        "features": sorted(stack.features),
        "driver": stack.drivers.get(target),
        "models": {
            name: model.model_dump(exclude={"path", "hub", "targets", "requests"})
            | ({"requests": stack.requests_of(name)} if model.requests else {})
            for name, model in stack.models.items()
            if applies(model.targets)
        },
        "waived": sorted(
            (waiver.rule, waiver.package)
            for waiver in stack.waivers
            if applies(waiver.targets) and waiver.until >= today()
        ),
    }
    # Unset ones are left out, so that a setting added in a later release voids no evidence.
    text = json.dumps({key: value for key, value in asked.items() if value}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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
