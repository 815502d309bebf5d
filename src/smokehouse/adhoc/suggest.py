"""The newest vLLM whose image would audit clear for a fleet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smokehouse.adhoc.check import check
from smokehouse.adhoc.entry import entry_of
from smokehouse.adhoc.lenient import Resolution, offers_for, resolve_leniently
from smokehouse.adhoc.pinned import fitting_pythons
from smokehouse.adhoc.request import Request
from smokehouse.adhoc.run.question import Question
from smokehouse.adhoc.screening import Screen, against_cuda
from smokehouse.adhoc.subject import stack_for
from smokehouse.audit.findings import UNREAD, Finding, Report, Verdict, verdict_after
from smokehouse.audit.package import Package
from smokehouse.engines.vllm.audit import judge_image, read_packages
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.hardware import cuda
from smokehouse.hardware.systems import glibc_of
from smokehouse.lock.source import run_time_requirements, sdist_for
from smokehouse.matrix.expand import DEFAULT_BASE
from smokehouse.matrix.pins import PYTHONS, Pin
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources
from smokehouse.wheels.wheel import SDIST_SUFFIX

_MOST_RUNS = 3  # Each takes minutes, and gigabytes.
_NEED_THE_CPU_TORCH = ("torchvision", "torchaudio", "torchcodec")


@dataclass(frozen=True)
class Candidate:
    version: str
    verdict: Verdict
    reason: str = ""  # why it was passed over
    entry: dict[str, Any] | None = None  # if it was not
    report: Report | None = None


def candidates(
    request: Request, question: Question | None, progress: Progress
) -> Iterator[Candidate]:
    """Releases from the newest down, ending with the first that is not passed over."""
    if len({target.is_gpu for target in request.targets}) > 1:
        raise BadInput("a stack is for GPUs or for CPUs.", "ask for each kind by itself.")
    if question and not request.targets[0].is_gpu:
        raise BadInput("a model is run on virtual GPUs alone.", "leave out --model.")
    catalog = Catalog(stack_for(request, "vllm", PYTHONS[0]), read_sources(Path()))
    screen, runs = Screen(catalog, progress), 0
    for version, is_source in _releases(request, catalog):
        own = replace(request, pins=(Pin("vllm", f"=={version}"),))
        stacks = [
            stack_for(own, f"vllm {version}", python, DEFAULT_BASE.format(python=python))
            for python in fitting_pythons(own, catalog)
        ]
        try:
            if is_source:
                candidate = _from_source(version, request, stacks[0], catalog)
            elif reason := screen.reason_against(stacks[0]):
                candidate = Candidate(version, "broken", reason)
            else:
                candidate = _audited(version, stacks, catalog, progress)
        except (Broken, Unavailable) as error:
            # Without the file's name, releases with one reason share a line.
            reason = error.message.replace(f"vllm-{version}{SDIST_SUFFIX}", "Its sdist")
            candidate = Candidate(version, verdict_after(error), reason.partition("\n")[0])
        if question and candidate.entry:
            runs += 1
            needs_compat = any(entry.get("compat") for entry in candidate.entry.values())
            candidate = _run(candidate, replace(own, compat=needs_compat), question, progress)
        progress.note(f"vllm {version}: {candidate.reason or candidate.verdict}")
        yield candidate
        if candidate.entry or runs == _MOST_RUNS:
            return


def _releases(request: Request, catalog: Catalog) -> list[tuple[str, bool]]:
    """Each with whether it is an sdist. The default index has no wheels for CPUs."""
    offers = [offer for python in PYTHONS for offer in offers_for(Pin("vllm"), python, catalog)]
    if not request.targets[0].is_gpu:
        offers = [offer for offer in offers if offer.version.local == "cpu"]
        offers += catalog.in_folders("vllm", SDIST_SUFFIX) + catalog.on_indexes(
            "vllm", SDIST_SUFFIX
        )
    usable = (offer for offer in offers if not (offer.yanked or offer.version.is_prerelease))
    releases = {(offer.version, offer.file.endswith(SDIST_SUFFIX)) for offer in usable}
    if not releases:
        raise Unavailable("the index has no vLLM for these targets.", "check the index's address.")
    return [(str(version), is_source) for version, is_source in sorted(releases, reverse=True)]


def none_is_clear(tried: list[Candidate]) -> SmokehouseError:
    if sum(bool(candidate.report) for candidate in tried) == _MOST_RUNS:
        message = f"the {_MOST_RUNS} newest releases that audit clear do not serve the model."
        return Broken(message, "run `smokehouse check --model` on the newest, which tries fixes.")
    if any(candidate.verdict == "unknown" for candidate in tried):
        return Unavailable("no release is known to be clear.", "mend what could not be read.")
    return Broken("no release is clear for this fleet.", "split the fleet, or upgrade its driver.")


def _passed_over(version: str, report: Report) -> Candidate:
    worst = next(finding for finding in report.findings if finding.prevents_clear)
    reason = f"On {', '.join(worst.targets)}: {worst.message}"
    return Candidate(version, report.verdict, " ".join(reason.split()))


def _resolved(stacks: list[Stack], catalog: Catalog) -> tuple[Stack, Resolution]:
    """They differ in their Python. It is the first that the dependencies have wheels for."""
    tried = []
    for stack in stacks:
        pins, glibc = list(stack.pins), glibc_of(stack.base)
        resolution = resolve_leniently(pins, [], glibc, stack, catalog, force=False)
        if resolution.suits_python:
            return stack, resolution
        tried.append((stack, resolution))
    return tried[0]


def _audited(version: str, stacks: list[Stack], catalog: Catalog, progress: Progress) -> Candidate:
    with progress.step(f"Resolving vllm {version}"):
        stack, resolution = _resolved(stacks, catalog)
    major = cuda.runtime_major({wheel.name: wheel.version for wheel in resolution.wheels})
    if stack.is_gpu and (reason := against_cuda(major, stack)):
        return Candidate(version, "broken", reason)
    packages, unread = read_packages(resolution.wheels, catalog, progress)
    plain = replace(stack, compat=False)
    report = judge_image(plain, packages, unread, stack.targets)
    if report.verdict == "clear" or not stack.compat:
        stack = plain
    else:
        report = judge_image(stack, packages, unread, stack.targets)
    if report.verdict != "clear":
        return _passed_over(version, report)
    required = {declared.name for package in packages.values() for declared in package.requires}
    omit = {name: "it has no wheel" for name in resolution.omitted if name in required}
    entry = entry_of(stack, packages, {"as-of": str(resolution.as_of or "none"), "omit": omit})
    return Candidate(version, "clear", "", entry, report)


def _run(
    candidate: Candidate, request: Request, question: Question, progress: Progress
) -> Candidate:
    """What a virtual card cannot run, it could not with an older release either."""
    report = check(request, progress, question)
    if report.verdict == "broken":
        return replace(_passed_over(candidate.version, report), report=report)
    return replace(candidate, verdict=report.verdict, report=report)


def _from_source(version: str, request: Request, stack: Stack, catalog: Catalog) -> Candidate:
    """There are no bytes to audit before the build, so only its requirements are read."""
    sdist = sdist_for(stack, catalog, None, None)
    needed = {pin.name: pin for pin in run_time_requirements(sdist, stack)} if sdist else {}
    packages = {"vllm": Package("vllm", version, None)}
    doubts = [(f"vllm {version} is built from its sdist, and audited then.", "lock and build it.")]
    if torch := needed.get("torch"):
        packages["torch"] = Package("torch", torch.version or "", None)
        python = fitting_pythons(replace(request, pins=(torch,)), catalog)[0]
        stack = replace(stack, python=python)
        if not offers_for(torch, python, catalog):
            doubts.append(
                (
                    f"No index has torch{torch.specifier}.",
                    "tie it to PyTorch's index under `indexes`.",
                )
            )
    omit = {}
    for name in (name for name in _NEED_THE_CPU_TORCH if name in needed):
        if not any(
            o.version.local == "cpu" for o in offers_for(needed[name], stack.python, catalog)
        ):
            omit[name] = "it needs a CUDA torch"
    targets = tuple(map(str, stack.targets))
    findings = tuple(Finding(UNREAD, "warning", "vllm", *doubt, targets) for doubt in doubts)
    entry = entry_of(stack, packages, {"omit": omit})
    return Candidate(version, "unknown", "", entry, Report(findings, (), verified=False))
