"""Run the same program and probes on a real card and on its virtual twin, and compare them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import Unavailable
from smokehouse.hardware import compat, cuda
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.results.cells import Check
from smokehouse.smoke.answers import Probed, read_answers
from smokehouse.smoke.container import run_in_containers
from smokehouse.smoke.plan import ON_VIRTUAL_CARD, Plan, environment_in_image, part_of, plan_for
from smokehouse.virtual_gpu.cards import CARDS, card_for, describe
from smokehouse.wheels.index import Catalog

_PROGRAM = {"module": "smokehouse.probes.launch.program", "revision": 1, "deadline": 900}


@dataclass(frozen=True)
class Comparison:
    subject: str
    real: str | None  # None if it did not run there
    virtual: str | None
    detail: str = ""

    @property
    def outcome(self) -> str:
        if self.real is None or self.virtual is None:
            return "not-run"
        return "pass" if self.real == self.virtual else "fail"


@dataclass(frozen=True)
class Calibration:
    real_card: str
    virtual_card: str
    driver: str
    comparisons: list[Comparison]


def calibrate(
    engine: Engine,
    image_id: str,
    stack: Stack,
    target: Target,
    gpus: list[str],
    catalog: Catalog,
    progress: Progress,
) -> Calibration:
    plan = _with_program(built_in_plan(engine, image_id, stack, target, catalog, progress))

    def run(part: Plan) -> Probed:
        output = run_in_containers(engine, image_id, stack, part, gpus, progress)
        return read_answers(part, output)[target.name]

    real = run(part_of(plan, ("compile", "forward"), plan["targets"]))
    if "hardware" not in real.found:
        absence = next(check.detail for check in real.checks if check.name == "hardware")
        raise Unavailable(f"calibration {absence}", "run it on a machine that has the card.")
    hardware = real.found["hardware"]
    card = _twin_of(hardware, target, stack)
    of_the_machine = ("hardware", "cards", "answers")
    known = {key: value for key, value in real.found.items() if key not in of_the_machine}
    virtual = run(part_of(plan, ("launch",), {target.name: known | {"card": card}}))
    comparisons = list(compare(real, virtual))
    return Calibration(hardware["name"], card["name"], card["driver"], comparisons)


def built_in_plan(
    engine: Engine,
    image_id: str,
    stack: Stack,
    target: Target,
    catalog: Catalog,
    progress: Progress,
) -> Plan:
    """Every probe of one cell, less the stack's own models."""
    lock = current_lock(stack)
    report = audit_image(stack, lock, None, [target], catalog, progress)
    environment = environment_in_image(stack, lock, report, None)
    environment = replace(environment, entrypoint=engine.entrypoint(image_id))
    return plan_for(replace(stack, models={}), lock, [target], environment)


def _with_program(plan: Plan) -> Plan:
    real = {"rung": "forward", "name": "program", "needs": "hardware", "expect": {}}
    virtual = {"rung": "launch", "name": f"{ON_VIRTUAL_CARD}program", "needs": "virtual_card"}
    virtual_program = _PROGRAM | virtual | {"expect": {"means_to_be_refused": True}}
    return plan | {"probes": [*plan["probes"], _PROGRAM | real, virtual_program]}


def _twin_of(hardware: dict[str, Any], target: Target, stack: Stack) -> dict[str, Any]:
    rule = current_lock(stack).compat_rule(stack.cuda, compat.FOLDER)
    same_name = [product for product, card in CARDS.items() if card["name"] == hardware["name"]]
    product = card_for(target, [*same_name, *stack.target_names])
    by_toolkit = dict(cuda.PTX_TOOLKITS.values())
    driver = hardware["driver"] or by_toolkit.get(hardware["cuda"])
    if not (product and driver):
        message = f"there is no virtual {target} with a driver for CUDA {hardware['cuda']}."
        raise Unavailable(message, "calibrate on another card or driver.")
    return describe(product, driver, 1, rule)


def _outcome_of(check: Check | None) -> str | None:
    return check.outcome if check and check.outcome != "not-run" else None


def compare(real: Probed, virtual: Probed) -> Iterator[Comparison]:
    answers = [side.found.get("answers", {}) for side in (real, virtual)]
    for case in answers[0] | answers[1]:
        yield Comparison(case, answers[0].get(case), answers[1].get(case))
    twins = {check.name.removeprefix(ON_VIRTUAL_CARD): check for check in virtual.checks}
    for check in real.checks:
        if check.rung != "forward" or check.name == "hardware":
            continue
        twin = twins.get(check.name)
        sides = (("real", check), ("virtual", twin or twins.get("card")))
        details = (f"{side}: {c.detail}" for side, c in sides if c and c.outcome != "pass")
        yield Comparison(check.name, _outcome_of(check), _outcome_of(twin), "\n".join(details))
