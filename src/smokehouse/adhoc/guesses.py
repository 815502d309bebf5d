"""Audit the pins that findings guess at, so that "pin X" is said only of one that helps."""

from dataclasses import replace
from datetime import UTC
from pathlib import Path

from smokehouse.adhoc.lenient import offers_for
from smokehouse.adhoc.pinned import from_pins
from smokehouse.adhoc.request import Request
from smokehouse.adhoc.subject import Subject
from smokehouse.audit.findings import Finding, Guess, Report
from smokehouse.audit.installation import Installation
from smokehouse.engines.vllm.audit import judge
from smokehouse.errors import Unavailable
from smokehouse.lock.dates import release_day, today
from smokehouse.matrix.pins import Pin, parse_requirement
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

_MOST_GUESSES = 2  # Each takes a resolution, and reading the wheels that it changes.


def with_guesses_audited(
    report: Report, request: Request, subject: Subject, progress: Progress
) -> Report:
    guesses = dict.fromkeys(each.guess for each in _errors(report) if each.guess)
    findings = list(report.findings)
    for guess in list(guesses)[:_MOST_GUESSES]:
        pin = _pin_for(guess, subject.installation)
        after = pin and _audit_with(pin, request, subject.installation, progress)
        if not after or not _faults(after) <= _faults(report):
            continue
        outcome = "the audit is clear" if after.verdict == "clear" else "this finding is gone"
        for number, finding in enumerate(findings):
            is_gone = _fault(finding) not in map(_fault, after.findings)
            if finding.guess == guess and is_gone:
                fix = f"pin {pin}{guess.reason}. With it {outcome}."
                findings[number] = replace(finding, fix=fix, guess=None, is_mended=True)
    return replace(report, findings=tuple(findings))


def with_pins_of_release_day(
    report: Report, request: Request, subject: Subject, progress: Progress
) -> Report:
    """What is broken today may have worked when the pins came out. Offer what has moved since."""
    errors = [finding for finding in _errors(report) if not finding.is_mended]
    now = subject.installation
    suspects = {name for each in errors for name in (each.package, *each.involved)} - now.named
    if not suspects:
        return report
    with progress.step("Resolving as of the pins' own day"):
        then = from_pins(
            replace(request, python=now.stack.python, as_of="auto"), Progress()
        ).installation
    moved = {
        n: v for n, v in then.versions.items() if now.versions.get(n) != v and n not in then.unread
    }
    after = judge(then, request.targets, today())
    findings = list(report.findings)
    for finding in errors:
        pins = [f"{n}=={moved[n]}" for n in finding.involved or [finding.package] if n in moved]
        if pins and _fault(finding) not in _faults(after):
            fix = f"pin {' '.join(pins)}, as on the pins' own day. That is a guess; "
            fix += f"`--as-of release` checks all of that day's versions.\nOr {finding.fix}"
            findings[findings.index(finding)] = replace(finding, fix=fix)
    return replace(report, findings=tuple(findings))


def _errors(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == "error"]


def _fault(finding: Finding) -> tuple[str, str, str]:
    return finding.rule, finding.package, finding.severity


def _faults(report: Report) -> set[tuple[str, str, str]]:
    return {_fault(finding) for finding in report.findings if finding.prevents_clear}


def _pin_for(guess: Guess, installation: Installation) -> Pin | None:
    pin, stack = parse_requirement(guess.requirement, Path()), installation.stack
    if not guess.since:
        return pin
    catalog = Catalog(stack, read_sources(Path()))
    try:
        user = Pin(guess.since, f"=={installation.packages[guess.since].version}")
        day = release_day(user, stack, catalog)
        offers = offers_for(pin, stack.python, catalog)
    except Unavailable:
        return None
    versions = [
        offer.version
        for offer in offers
        if day and offer.uploaded and offer.uploaded.astimezone(UTC).date() <= day
        if not (offer.yanked or offer.version.is_prerelease)
    ]
    return replace(pin, specifier=f"=={max(versions)}") if versions else None


def _audit_with(
    pin: Pin, request: Request, before: Installation, progress: Progress
) -> Report | None:
    """As if it were one more argument. None if that leaves something unread."""
    changed = replace(
        request,
        python=before.stack.python,
        pins=(*(each for each in request.pins if each.name != pin.name), pin),
        hashes={name: own for name, own in request.hashes.items() if name != pin.name},
        is_whole=False,
    )
    with progress.step(f"Auditing the fix {pin}"):
        installation = from_pins(changed, Progress()).installation
        if installation.unread.keys() - before.unread.keys() or pin.name in installation.unread:
            return None
        return judge(installation, request.targets, today())
