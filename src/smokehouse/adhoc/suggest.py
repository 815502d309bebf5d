"""The newest vLLM whose image would audit clear for a fleet."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from smokehouse.adhoc.adopt import entry_of
from smokehouse.adhoc.check import check
from smokehouse.adhoc.lenient import Resolution, offers_for, resolve_leniently
from smokehouse.adhoc.pinned import fitting_pythons
from smokehouse.adhoc.request import Request, stack_for
from smokehouse.adhoc.run.question import Question
from smokehouse.audit.findings import UNREAD, Finding, Report, Verdict, verdict_after
from smokehouse.audit.package import Package, Unread, requirements_in
from smokehouse.engines.vllm.architectures import architectures_in, span_that_knows
from smokehouse.engines.vllm.audit import judge_image, read_packages
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.facts.archive import members_in
from smokehouse.facts.extract import requires_of
from smokehouse.facts.gather import read_with
from smokehouse.facts.model import Damaged
from smokehouse.hardware import compat, cuda
from smokehouse.hardware.systems import glibc_of
from smokehouse.hardware.targets import Target
from smokehouse.lock.resolve import rank_of, tag_ranks, wheel_at
from smokehouse.lock.source import run_time_requirements, sdist_for
from smokehouse.matrix.expand import DEFAULT_BASE
from smokehouse.matrix.pins import PYTHONS, Pin, marker_holds
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.virtual_gpu.cards import names_of_cards
from smokehouse.wheels.index import Catalog, Offer
from smokehouse.wheels.sources import read_sources
from smokehouse.wheels.wheel import SDIST_SUFFIX, Wheel

_MOST_RUNS = 3  # Each takes minutes, and gigabytes.
_NEED_THE_CPU_TORCH = ("torchvision", "torchaudio", "torchcodec")
# No other wheel can mend an error of these.
_RULES_OF_ONE_WHEEL = ("device", "kernel-arch", "glibc")
# Nor of these, except with `compat`, which goes by the runtime's wheel.
_RULES_OF_DRIVERS = ("driver", "ptx-driver")
_RUNTIME = re.compile(r"(?:nvidia-cuda-runtime(?:-cu\d+)?|cuda-toolkit)[=~>]=(\d+)")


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


def _wheels_of_vllm(catalog: Catalog) -> list[Offer]:
    return [offer for python in PYTHONS for offer in offers_for(Pin("vllm"), python, catalog)]


def _usable(offers: Sequence[Offer]) -> list[Offer]:
    return [offer for offer in offers if not (offer.yanked or offer.version.is_prerelease)]


def _releases(request: Request, catalog: Catalog) -> list[tuple[str, bool]]:
    """Each with whether it is an sdist. The default index has no wheels for CPUs."""
    offers = _wheels_of_vllm(catalog)
    if not request.targets[0].is_gpu:
        offers = [offer for offer in offers if offer.version.local == "cpu"]
        offers += catalog.anywhere("vllm", SDIST_SUFFIX)
    releases = {(offer.version, offer.file.endswith(SDIST_SUFFIX)) for offer in _usable(offers)}
    if not releases:
        raise Unavailable("the index has no vLLM for these targets.", "check the index's address.")
    return [(str(version), is_source) for version, is_source in sorted(releases, reverse=True)]


def releases_that_know(
    request: Request, architectures: Sequence[str], progress: Progress
) -> tuple[str, str]:
    """The oldest and the newest."""
    catalog = Catalog(stack_for(request, "vllm", PYTHONS[0]), read_sources(Path()))
    offers = {str(offer.version): offer for offer in _usable(_wheels_of_vllm(catalog))}

    def known_to(version: str) -> set[str]:
        offer = offers[version]
        with progress.step(f"Reading vllm {version}"):
            wheel = wheel_at(offer.url, offer.file, offer.sha256, offer.size, catalog)
            try:
                return architectures_in(wheel, catalog)
            except Damaged as error:
                raise Unavailable(f"{offer.file} cannot be read: {error}.", "try again.") from None

    if span := span_that_knows(architectures, sorted(offers, key=Version), known_to):
        return span
    fix = "run `smokehouse check --model`: vLLM may serve it through Transformers, or a plugin."
    raise Broken(f"no release of vLLM has {' or '.join(architectures)} in its table.", fix)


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
    return Candidate(version, "clear", "", _named(entry, stack), report)


def _named(entry: dict[str, Any], stack: Stack) -> dict[str, Any]:
    name = "vllm" + entry["vllm"].partition("+")[0]
    if cuda := entry.get("cuda"):
        name += f"-cu{cuda.replace('.', '')}"
    elif not stack.is_gpu:
        name += "-cpu"
    return {name: entry}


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
            fix = "tie it to PyTorch's index under `indexes`."
            doubts.append((f"No index has torch{torch.specifier}.", fix))
    omit = {}
    for name in (name for name in _NEED_THE_CPU_TORCH if name in needed):
        if not any(
            o.version.local == "cpu" for o in offers_for(needed[name], stack.python, catalog)
        ):
            omit[name] = "it needs a CUDA torch"
    targets = tuple(map(str, stack.targets))
    findings = tuple(Finding(UNREAD, "warning", "vllm", *doubt, targets) for doubt in doubts)
    entry = entry_of(stack, packages, {"omit": omit})
    report = Report(findings, (), verified=False)
    return Candidate(version, "unknown", "", _named(entry, stack), report)


class Screen:
    def __init__(self, catalog: Catalog, progress: Progress) -> None:
        self._catalog, self._progress = catalog, progress
        self._wheel, self._requires = cache(self._wheel_of), cache(self._requires_of)
        self._against_torch: dict[Wheel, str | None] = {}

    def reason_against(self, stack: Stack) -> str | None:
        """None says only that the whole audit must tell."""
        if not (vllm := self._newest(stack.pins[0], stack)):
            return None
        declared = self._declared(vllm, stack)
        exact = [Pin("torch", str(each.specifier)) for each in declared if each.name == "torch"]
        torch = self._newest(exact[0], stack) if exact and exact[0].version else None
        declared += self._declared(torch, stack) if torch else []
        if stack.is_gpu and (reason := _against_runtime(declared, stack)):
            return reason
        if not torch:
            return None
        if torch not in self._against_torch:  # Several releases share one.
            alone = replace(stack, pins=(exact[0],), promises={})
            self._against_torch[torch] = self._against([torch], alone)
        return self._against_torch[torch] or self._against([vllm, torch], stack)

    def _newest(self, pin: Pin, stack: Stack) -> Wheel | None:
        offers = offers_for(pin, stack.python, self._catalog)
        if len({offer.version for offer in offers}) > 1:  # such as 2.8.0 and 2.8.0+cpu
            offers = [offer for offer in offers if bool(offer.version.local) != stack.is_gpu]
        ranks = tag_ranks(stack.python, stack.arch)
        return self._wheel(max(offers, key=lambda o: rank_of(o.file, ranks))) if offers else None

    def _wheel_of(self, offer: Offer) -> Wheel:
        return wheel_at(offer.url, offer.file, offer.sha256, offer.size, self._catalog)

    def _requires_of(self, wheel: Wheel) -> list[Requirement]:
        with suppress(Damaged, Unavailable):
            texts = read_with(
                lambda file, _: requires_of(members_in(file, wheel.size)), wheel, self._catalog
            )
            return requirements_in(texts)
        return []

    def _declared(self, wheel: Wheel, stack: Stack) -> list[Requirement]:
        return [
            each
            for each in self._requires(wheel)
            if marker_holds(str(each.marker or ""), stack.python, stack.arch)
        ]

    def _against(self, wheels: Sequence[Wheel], stack: Stack) -> str | None:
        packages, unread = read_packages(wheels, self._catalog, self._progress)
        others = {each.name for wheel in wheels for each in self._declared(wheel, stack)}
        for name in others - packages.keys():
            packages[name], unread[name] = Package(name, "", None), Unread("", "")
        rules = _RULES_OF_ONE_WHEEL if stack.compat else (*_RULES_OF_ONE_WHEEL, *_RULES_OF_DRIVERS)
        for finding in judge_image(stack, packages, unread, stack.targets).findings:
            if finding.severity == "error" and finding.rule in rules:
                return f"On {', '.join(finding.targets)}: {finding.message}"
        return None


def _against_runtime(declared: Sequence[Requirement], stack: Stack) -> str | None:
    found = (_RUNTIME.match(f"{each.name}{each.specifier}") for each in declared)
    return against_cuda(max((int(each[1]) for each in found if each), default=0), stack)


def against_cuda(major: int, stack: Stack) -> str | None:
    """0 is for a stack with no CUDA runtime."""
    for target in stack.targets if major else ():
        driver, needed = stack.drivers.get(target), cuda.driver_for_runtime(major)
        if driver and cuda.is_older(driver, needed) and not _has_compat(major, stack, target):
            return f"Its CUDA {major} needs driver {needed}."
        if target.capability < cuda.lowest_capability(major):
            return f"Its CUDA {major} cannot compile for {target}."
    return None


def _has_compat(major: int, stack: Stack, target: Target) -> bool:
    rule = compat.rule_for(compat.version_for(stack.drivers.values()), f"{major}.0")
    cards = names_of_cards(target, stack.target_names)
    return stack.compat and compat.is_used(rule, stack.drivers[target], target.capability, cards)
