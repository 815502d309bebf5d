"""Apply rules to every target, then the matrix's waivers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import TypeVar

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import SEVERITIES, UNREAD, Cell, Finding, Report, verdict_of
from smokehouse.audit.rules.kernels import oldest_driver
from smokehouse.hardware.targets import Target
from smokehouse.matrix.schema import Waiver

AnyDeployment = TypeVar("AnyDeployment", bound=Deployment)


def _unread(deployment: Deployment) -> Iterator[Finding]:
    for name, (why, fix) in deployment.installation.unread.items():
        yield Finding(UNREAD, "warning", name, why, fix)


def _waived(finding: Finding, target: Target, waivers: Sequence[Waiver], today: date) -> Finding:
    fitting = [
        waiver
        for waiver in waivers
        if (waiver.rule, waiver.package) == (finding.rule, finding.package)
        if not waiver.targets or target.name in waiver.targets
    ]
    if not fitting:
        return finding
    waiver = max(fitting, key=lambda waiver: waiver.until)
    if waiver.until < today:
        return replace(finding, message=f"{finding.message} Its waiver ended on {waiver.until}.")
    message = f"{finding.message} Waived until {waiver.until}: {waiver.reason}"
    return replace(finding, severity="note", message=message)


def apply_rules(
    rules: Sequence[Callable[[AnyDeployment], Iterable[Finding]]],
    deployments: Sequence[AnyDeployment],
    today: date,
) -> Report:
    """The deployments are of one installation. A finding that several share is given once."""
    installation = deployments[0].installation
    targets_of: dict[Finding, list[str]] = defaultdict(list)
    cells = []
    from_system: set[str] = set()
    for deployment in deployments:
        target = deployment.target
        raw = [finding for rule in rules for finding in rule(deployment)]
        raw += _unread(deployment)
        findings = [_waived(each, target, installation.stack.waivers, today) for each in raw]
        for finding in dict.fromkeys(findings):
            targets_of[finding].append(target.name)
        driver = oldest_driver(deployment)
        cells.append(Cell(target.name, verdict_of(findings), deployment.backend, driver))
        for binary in deployment.required:
            from_system.update(installation.linkage.from_system(binary))
    ordered = sorted(targets_of, key=lambda finding: SEVERITIES.index(finding.severity))
    all_facts = [package.facts for package in installation.packages.values()]
    return Report(
        findings=tuple(replace(finding, targets=tuple(targets_of[finding])) for finding in ordered),
        cells=tuple(cells),
        verified=all(facts and facts.verified for facts in all_facts),
        system_libraries=tuple(sorted(from_system & installation.system.libraries)),
    )
