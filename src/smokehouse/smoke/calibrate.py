"""Run the same program and probes on a real card and on its virtual twin, and compare them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import Unavailable
from smokehouse.hardware import compat, cuda
from smokehouse.hardware.targets import Target
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.results.cells import ON_VIRTUAL_CARD, Check
from smokehouse.run.plan import Conditions, plan_for
from smokehouse.run.protocol import Device, Plan, Probe
from smokehouse.run.runners import Probed, run_plan
from smokehouse.run.runners.container import ContainerRunner
from smokehouse.virtual_gpu.cards import CARDS, card_for, describe
from smokehouse.virtual_gpu.description import Card
from smokehouse.wheels.index import Catalog

_PROGRAM = Probe("forward", "program", "smokehouse.probes.cards:program", needs="hardware")
_VIRTUAL_PROGRAM = replace(
    _PROGRAM,
    rung="launch",
    name=f"{ON_VIRTUAL_CARD}program",
    needs="virtual_card",
    provokes_refusals=True,
)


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
    plan = built_in_plan(engine, image_id, stack, target, catalog, progress)
    plan = replace(plan, probes=(*plan.probes, _PROGRAM, _VIRTUAL_PROGRAM))
    runner = ContainerRunner(engine, image_id, gpus=gpus)
    real = run_plan(runner, plan.part("compile", "forward"), stack.name, progress)[target.name]
    if not (hardware := real.known.hardware):
        absence = next(check.detail for check in real.checks if check.name == "hardware")
        raise Unavailable(f"calibration {absence}", "run it on a machine that has the card.")
    card = _twin_of(hardware, target, stack)
    known = replace(real.known, card=card, hardware=None, visible_cards=(), answers={})
    launches = replace(plan.part("launch"), targets={target.name: known})
    virtual = run_plan(runner, launches, stack.name, progress)[target.name]
    return Calibration(hardware.name, card.name, card.driver.version, list(compare(real, virtual)))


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
    conditions = Conditions(report, entrypoint=engine.entrypoint(image_id))
    return plan_for(replace(stack, models={}), lock, [target], conditions)


def _twin_of(hardware: Device, target: Target, stack: Stack) -> Card:
    rule = current_lock(stack).compat_rule(stack.cuda, compat.FOLDER)
    same_name = [product for product, card in CARDS.items() if card["name"] == hardware.name]
    product = card_for(target, [*same_name, *stack.target_names])
    by_toolkit = dict(cuda.PTX_TOOLKITS.values())
    driver = hardware.driver or by_toolkit.get(hardware.cuda or "")
    if not (product and driver):
        message = f"there is no virtual {target} with a driver for CUDA {hardware.cuda}."
        raise Unavailable(message, "calibrate on another card or driver.")
    return describe(product, driver, 1, rule)


def _outcome_of(check: Check | None) -> str | None:
    return check.outcome if check and check.outcome != "not-run" else None


def compare(real: Probed, virtual: Probed) -> Iterator[Comparison]:
    answers = [dict(side.known.answers) for side in (real, virtual)]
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
