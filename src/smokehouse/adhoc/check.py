"""The audit and the run of any pins, environment or image, with the pins that would mend it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet

from smokehouse.adhoc.lenient import offers_for
from smokehouse.adhoc.pinned import from_pins
from smokehouse.adhoc.request import Request, Subject
from smokehouse.audit.findings import UNREAD, Finding, Guess, Installed, Report
from smokehouse.audit.installation import Installation
from smokehouse.engines.vllm.audit import judge
from smokehouse.errors import Unavailable, first_few
from smokehouse.hardware.targets import X86
from smokehouse.lock.dates import release_day, today
from smokehouse.matrix.pins import Pin, parse_requirement
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

_MOST_GUESSES = 2  # Each takes a resolution, and reading the wheels that it changes.


if TYPE_CHECKING:  # What a run imports would add a quarter to the time of an audit.
    from smokehouse.adhoc.run.question import Question
    from smokehouse.run.runners import Runner


def check(request: Request, progress: Progress, question: Question | None = None) -> Report:
    return judge_subject(request, from_pins(request, progress), progress, question)


def judge_subject(
    request: Request, subject: Subject, progress: Progress, question: Question | None
) -> Report:
    installation = subject.installation
    report = judge(installation, request.targets, today())
    if subject.wheels and not subject.doubted_indexes:
        report = with_guesses_audited(report, request, subject, progress)
    if question:
        from smokehouse.adhoc.run.answer import with_runs
        from smokehouse.adhoc.run.neighbours import with_neighbours_run

        runner = subject.runner if "vllm" in installation.packages else _nothing_to_serve
        report = with_runs(report, installation, runner, question, request.target_names, progress)
        if subject.wheels and not subject.doubted_indexes:
            report = with_neighbours_run(report, request, installation, question, progress)
    if request.as_of == "none" and subject.wheels and not subject.doubted_indexes:
        report = with_pins_of_release_day(report, request, subject, progress)
    if subject.doubted_indexes:
        report = _in_doubt(report, subject.doubted_indexes)
    packages = (
        Installed(name, package.version, name in installation.named)
        for name, package in sorted(installation.packages.items())
    )
    understood = _understood(request, subject, question)
    return replace(report, understood=understood, packages=tuple(packages))


def _nothing_to_serve() -> Runner:
    raise Unavailable("vLLM is not among the packages.", "add it, or leave out the run.")


def _in_doubt(report: Report, indexes: Sequence[str]) -> Report:
    """Another index may have other bytes under the same version, so no finding is certain."""
    doubt = Finding(
        UNREAD,
        "warning",
        "index",
        f"The text names the index {first_few(indexes)}, which was not contacted. The wheels that "
        "were read may not be the ones that it has.",
        "if you trust it, name it in UV_INDEX or UV_FIND_LINKS, and check again.",
        targets=tuple(cell.target for cell in report.cells),
    )
    findings = [replace(finding, severity="warning") for finding in report.findings]
    cells = tuple(replace(cell, verdict="unknown") for cell in report.cells)
    return replace(report, findings=(doubt, *findings), cells=cells)


def _understood(request: Request, subject: Subject, question: Question | None) -> dict[str, str]:
    installation, own = subject.installation, subject.understood
    of_conda = [each for each in request.of_conda if _has(installation, each.pin)]
    unused = [each for each in request.of_conda if each not in of_conda]
    passed_over = [f"{each.pin} on {each.place}" for each in (*request.passed_over, *unused)]
    understood = {
        **{key: value for key, value in own.items() if key != "as-of"},
        "target": ", ".join(map(str, request.targets)),
        "python": installation.stack.python,
        "arch": None if installation.stack.arch == X86 else installation.stack.arch,
        "driver": request.driver,
        "compat": installation.offered_compat["version"] if request.compat else None,
        "glibc": request.glibc,
        "nvcc": request.nvcc,
        "backend": ", ".join(request.backends),
        "dtype": request.dtype,
        "constraints": first_few(request.constraints, 10),
        "overrides": first_few(request.overrides, 10),
        "serve-args": str(request.arguments),
        "set": ", ".join(request.variables),
        "as-of": own.get("as-of"),
        "model": question and (question.model or "built in"),
        "read from the index in place of conda's": first_few([m.name for m in of_conda], 10),
        "passed over": first_few([*(subject.remarks or request.remarks), *passed_over], 10),
    }
    return {key: value for key, value in understood.items() if value}


def _has(installation: Installation, pin: Pin) -> bool:
    package = installation.packages.get(pin.name)
    return bool(package and package.facts and package.version in SpecifierSet(pin.specifier))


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
        on_that_day = replace(request, python=now.stack.python, as_of="auto")
        then = from_pins(on_that_day, Progress()).installation
    read = {name: version for name, version in then.versions.items() if name not in then.unread}
    moved = {name: version for name, version in read.items() if now.versions.get(name) != version}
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
    changed = request.with_pins([pin], before.stack.python)
    with progress.step(f"Auditing the fix {pin}"):
        installation = from_pins(changed, Progress()).installation
        if installation.unread.keys() - before.unread.keys() or pin.name in installation.unread:
            return None
        return judge(installation, request.targets, today())
