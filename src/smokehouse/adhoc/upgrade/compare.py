"""One side of an upgrade, with its audit and its runs, and what differs between two."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from smokehouse.adhoc.request import Request
from smokehouse.adhoc.run.answer import with_runs
from smokehouse.adhoc.run.question import Question, make_question
from smokehouse.audit.findings import Report, Run
from smokehouse.audit.installation import Installation
from smokehouse.audit.package import Package, Unread
from smokehouse.engines.vllm.audit import judge, read_stacks, system_of
from smokehouse.engines.vllm.defaults import defaults_of
from smokehouse.engines.vllm.serve_arguments import ServeArguments
from smokehouse.errors import BadInput
from smokehouse.files import scratch_folder
from smokehouse.hardware.targets import Target
from smokehouse.image import contents
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.portable.flags import flag_of
from smokehouse.progress import Progress
from smokehouse.smoke.environment import installed_as_its_image
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources

BUILT_IN = "the built-in model"


@dataclass(frozen=True)
class Served:
    verdict: str
    run: Run | None = None
    cause: str | None = None


@dataclass(frozen=True)
class Side:
    stack: Stack
    lock: Lock
    packages: Mapping[str, Package]
    unread: Mapping[str, Unread]
    served: dict[tuple[str, str], Served] = field(default_factory=dict)  # by model and target

    @cached_property
    def installation(self) -> Installation:
        system = system_of(self.stack, self.lock)
        return Installation(self.stack, self.packages, system, is_image=True, unread=self.unread)

    @cached_property
    def report(self) -> Report:
        return judge(self.installation, self.stack.targets, today())

    @property
    def verdict(self) -> str:
        verdicts = {self.report.verdict, *(each.verdict for each in self.served.values())}
        return next(each for each in ("broken", "unknown", "clear") if each in verdicts)

    def summary(self) -> dict[str, Any]:
        return {
            "vllm": self.lock.vllm_version,
            "cuda": self.stack.cuda,
            "verdict": self.verdict,
            "bytes": sum(wheel.size for wheel in self.lock.wheels),
            "cells": [
                {
                    key: getattr(cell, key)
                    for key in ("target", "verdict", "backend", "oldest_driver")
                }
                for cell in self.report.cells
            ],
        }


def sides_of(
    locked: Sequence[tuple[Stack, Lock]], sources: Sources, progress: Progress
) -> list[Side]:
    stacks = [(lock.wheels, Catalog(stack, sources)) for stack, lock in locked]
    read = zip(locked, read_stacks(stacks, progress), strict=True)
    return [Side(stack, lock, *packages) for (stack, lock), packages in read]


def with_the_cuda_of_its_torch(side: Side) -> Side:
    torch = side.packages.get("torch")
    if not (side.stack.cuda and torch and (cuda := torch.build_info("cuda"))):
        return side
    return replace(side, stack=replace(side.stack, cuda=cuda))


def _question(side: Side, name: str, progress: Progress) -> Question:
    request = Request((), side.stack.targets)
    if not (model := side.stack.models.get(name)):
        return make_question(request, None, None, 0, progress)
    place = str(side.stack.model_folder(name)) if model.path else side.lock.source_of(model)
    request = replace(request, arguments=ServeArguments(tuple(model.args)))
    question = make_question(request, place, model.gpus, 0, progress)
    return replace(question, requests=tuple(side.stack.requests_of(name)))


def _serve(side: Side, name: str, target: Target, catalog: Catalog, progress: Progress) -> Served:
    (cell,) = (each for each in side.report.cells if each.target == target.name)
    if cell.verdict == "broken":
        return Served("broken", cause="It was not run, since the audit fails.")
    with scratch_folder() as work:
        try:
            report = with_runs(
                replace(side.report, findings=(), cells=(cell,)),
                side.installation,
                lambda: installed_as_its_image(
                    side.stack, side.lock, None, catalog, work, progress
                )[0],
                _question(side, name, progress),
                side.stack.target_names,
                progress,
            )
        except BadInput as error:
            return Served("broken", cause=error.message)
    cause = next((each.message for each in report.findings if each.prevents_clear), None)
    worst = next((each for each in report.cells if each.verdict == report.verdict), report.cells[0])
    return Served(report.verdict, worst.run, cause)


def serve_models(side: Side, sources: Sources, progress: Progress) -> None:
    catalog = Catalog(side.stack, sources)
    for target in side.stack.targets if side.stack.is_gpu else ():
        for name in side.stack.models_on(target) or [BUILT_IN]:
            progress.note(f"Serving {name} on {target} with vLLM {side.lock.vllm_version}.")
            side.served[name, target.name] = _serve(side, name, target, catalog, progress)


def moved_packages(before: Side, after: Side) -> Iterator[dict[str, Any]]:
    old, new = before.lock.versions, after.lock.versions
    for name in sorted({*old, *new}, key=lambda name: (name != "vllm", name)):
        if old.get(name) != new.get(name):
            users = [
                p.name for p in after.packages.values() if any(r.name == name for r in p.requires)
            ]
            asked_by = [] if name in old else users
            yield {
                "name": name,
                "before": old.get(name),
                "after": new.get(name),
                "asked_by": asked_by,
            }


def bytes_to_pull(before: Side, after: Side) -> int:
    """For a node that has the old image. A layer of wheels is about as large as they are."""
    old, new = (contents.built_layers(side.lock, None) for side in (before, after))
    return sum(wheel.size for layer in new if layer not in old for wheel in layer)


def changed_defaults(before: Side, after: Side) -> Iterator[dict[str, str]]:
    """But for those that the stack sets itself."""
    old, new = (defaults_of(side.packages["vllm"]) for side in (before, after))
    models = after.stack.models.values()
    given = [set(map(flag_of, model.args)) for model in models] or [set()]
    own = {*after.stack.env, *set.intersection(*given)}
    for name in sorted((old.keys() & new.keys()) - own):
        if old[name] != new[name]:
            yield {"name": name, "before": old[name], "after": new[name]}


def findings_of(before: Side, after: Side) -> Iterator[dict[str, Any]]:
    """Those of the new stack. One that the old had too differs only in versions and counts."""

    def without_versions(text: str, side: Side) -> str:
        for package in side.packages.values():
            text = text.replace(str(package), package.name)
        return re.sub(r"\d+ of \d+", "some", text)

    known = {without_versions(finding.message, before) for finding in before.report.findings}
    for finding, fields in zip(
        after.report.findings, after.report.to_json()["findings"], strict=True
    ):
        yield fields | {"is_new": without_versions(finding.message, after) not in known}


def comparison(before: Side, after: Side) -> dict[str, Any]:
    models = []
    for (model, target), served in after.served.items():
        earlier = before.served.get((model, target))
        sides = {"before": earlier and asdict(earlier), "after": asdict(served)}
        models.append({"model": model, "target": target, **sides})
    return {
        "stack": after.stack.name,
        "verdict": after.verdict,
        "before": before.summary(),
        "after": after.summary(),
        "packages": list(moved_packages(before, after)),
        "download_bytes": bytes_to_pull(before, after),
        "defaults": list(changed_defaults(before, after)),
        "findings": list(findings_of(before, after)),
        "models": models,
    }
