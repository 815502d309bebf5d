"""Rule a vLLM release out by the cheapest facts: metadata, then torch, then its own wheel."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from packaging.requirements import Requirement

from smokehouse.adhoc.lenient import offers_for
from smokehouse.audit.package import Package, Unread, requirements_in
from smokehouse.engines.vllm.audit import judge_image, read_packages
from smokehouse.errors import Unavailable
from smokehouse.facts.extract import requires_of
from smokehouse.facts.gather import read_with
from smokehouse.facts.members import members_in
from smokehouse.facts.model import Damaged
from smokehouse.hardware import compat, cuda
from smokehouse.hardware.targets import Target
from smokehouse.lock.resolve import rank_of, tag_ranks, wheel_at
from smokehouse.matrix.pins import Pin, marker_holds
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.virtual_gpu.cards import names_of_cards
from smokehouse.wheels.index import Catalog, Offer
from smokehouse.wheels.wheel import Wheel

# No other wheel can mend an error of these.
_RULES_OF_ONE_WHEEL = ("device", "kernel-arch", "glibc")
# Nor of these, except with `compat`, which goes by the runtime's wheel.
_RULES_OF_DRIVERS = ("driver", "ptx-driver")
_RUNTIME = re.compile(r"(?:nvidia-cuda-runtime(?:-cu\d+)?|cuda-toolkit)[=~>]=(\d+)")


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
