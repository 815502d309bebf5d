"""The audit, and the run, of any pins, environment or image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet

from smokehouse.adhoc.guesses import with_guesses_audited, with_pins_of_release_day
from smokehouse.adhoc.pinned import from_pins
from smokehouse.adhoc.request import Request
from smokehouse.adhoc.subject import Subject
from smokehouse.audit.findings import UNREAD, Finding, Installed, Report
from smokehouse.audit.installation import Installation
from smokehouse.engines.vllm.audit import judge
from smokehouse.errors import Unavailable, first_few
from smokehouse.hardware.targets import X86
from smokehouse.lock.dates import today
from smokehouse.matrix.pins import Pin
from smokehouse.progress import Progress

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

        runner = subject.runner if "vllm" in installation.packages else _nothing_to_serve
        runner = runner if installation.stack.arch == X86 else _no_virtual_card
        report = with_runs(report, installation, runner, question, request.target_names, progress)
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


def _no_virtual_card() -> Runner:
    raise Unavailable("the virtual card is for x86-64 stacks alone.", "leave out the run.")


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
    passed_over = [f"{m.pin} on line {m.line}" for m in (*request.passed_over, *unused)]
    understood = {
        **{key: value for key, value in own.items() if key != "as-of"},
        "target": ", ".join(map(str, request.targets)),
        "python": installation.stack.python,
        "arch": None if installation.stack.arch == X86 else installation.stack.arch,
        "driver": request.driver,
        "compat": installation.offered_compat["version"] if request.compat else None,
        "glibc": request.glibc,
        "backend": ", ".join(request.backends),
        "dtype": request.dtype,
        "as-of": own.get("as-of"),
        "model": question and (question.model or "built in"),
        "read from the index in place of conda's": first_few([m.name for m in of_conda], 10),
        "passed over": first_few(passed_over, 10),
    }
    return {key: value for key, value in understood.items() if value}


def _has(installation: Installation, pin: Pin) -> bool:
    package = installation.packages.get(pin.name)
    return bool(package and package.facts and package.version in SpecifierSet(pin.specifier))
