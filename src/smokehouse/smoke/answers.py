"""What the probes printed, as each target's checks."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from smokehouse.credentials import redact
from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.errors import tail
from smokehouse.hardware.targets import Target
from smokehouse.probes.protocol import MARKER, is_wanted
from smokehouse.results.cells import Check, ModelFiles, Outcome
from smokehouse.smoke.plan import Plan, part_of
from smokehouse.stored import Frozen


class _Answer(Frozen):
    name: str
    targets: list[str]
    outcome: Outcome
    detail: str
    fix: str | None = None
    limit: str | None = None
    found: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    seconds: float
    log: str
    revision: int | None = None
    model: ModelFiles | None = None
    backend: str | None = None
    launches: int | None = None
    kernels: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Probed:
    checks: list[Check]
    found: dict[str, Any]  # what the plan knew of the target, and what the probes added


def marked(output: str, marker: str) -> tuple[list[Any], list[str]]:
    """The objects on marked lines, and the other lines. A log may put a time before each."""
    objects, noise = [], []
    for line in output.split("\n"):
        try:
            objects.append(json.JSONDecoder().raw_decode(line.partition(marker)[2])[0])
        except (ValueError, RecursionError):
            noise.append(line[:500])
    return objects, noise


def read_answers(plan: Plan, output: str) -> dict[str, Probed]:
    """A probe that should have answered, and did not, is `not-run`."""
    objects, noise = marked(output, MARKER)
    answers: dict[tuple[str, str], _Answer] = {}
    for each in objects:
        try:
            answer = _Answer.model_validate(each)
        except ValidationError:
            continue
        answers |= {(target, answer.name): answer for target in answer.targets}
    lost = ("the probes stopped before this one.\n" + redact(tail("\n".join(noise), 10))).strip()
    probed = {}
    for target, known in plan["targets"].items():
        probed[target] = result = Probed([], dict(known))
        for probe in plan["probes"]:
            if not is_wanted(probe, result.found):
                continue
            fields: dict[str, Any] = {"name": probe["name"], "outcome": "not-run", "detail": lost}
            if given := answers.get((target, probe["name"])):
                result.found.update(given.found)
                fields = given.model_dump(exclude={"targets", "found"})
                fields |= {"detail": redact(given.detail), "log": redact(given.log)}
            result.checks.append(_with_caveat(Check(rung=probe["rung"], **fields), Target(target)))
    return probed


def known_after(plan: Plan, output: str) -> dict[str, dict[str, Any]]:
    return {target: probed.found for target, probed in read_answers(plan, output).items()}


def launch_plans(plan: Plan, output: str) -> dict[str, Plan]:
    """One for each target that still needs the launch rung after the probes that gave `output`."""
    plans = {}
    for target, known in known_after(plan, output).items():
        own = part_of(plan, ("launch",), {target: known})
        if any(is_wanted(probe, known) for probe in own["probes"]):
            plans[target] = own
    return plans


def _with_caveat(check: Check, target: Target) -> Check:
    loads = (
        check.name == "flash-attn-op" and check.outcome == "pass" and "torch.ops" in check.detail
    )
    if not loads or BACKENDS["flash-attn"].runs_on(target):
        return check
    lowest = BACKENDS["flash-attn"].lowest_capability
    caveat = f"FlashAttention 2 loads but cannot run on {target}: it needs sm{lowest} or later."
    return check.model_copy(update={"detail": f"{check.detail} {caveat}"})
