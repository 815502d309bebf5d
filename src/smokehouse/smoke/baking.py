"""Start a stack's models on a virtual card, for what their compilers leave in /cache."""

from dataclasses import replace
from pathlib import Path

from smokehouse.errors import Broken, Unavailable
from smokehouse.hardware.targets import Target
from smokehouse.image.baked import Started
from smokehouse.image.build import audit_job
from smokehouse.image.request import BuildJob
from smokehouse.progress import Progress
from smokehouse.results.cells import Check
from smokehouse.run.plan import Conditions, plan_for
from smokehouse.run.protocol import Plan, Serving
from smokehouse.run.runners import compiled_entry, observe, probed
from smokehouse.run.runners.container import MODELS_HINT, ContainerRunner
from smokehouse.run.serving import own_model_files
from smokehouse.run.watch import Watch


def plan_of_starts(job: BuildJob, image_id: str, target: Target, progress: Progress) -> Plan:
    """The card, and then the stack's own models or else the built-in one."""
    stack, lock = job.stack, job.lock
    conditions = Conditions(
        audit_job(job, [target], progress),
        entrypoint=job.engine.entrypoint(image_id),
        models_hint=MODELS_HINT,
        model_files=own_model_files(stack, lock, progress),
        rungs=("launch",),
    )
    plan = plan_for(stack, lock, [target], conditions)
    built_in, *own = (probe for probe in plan.probes if isinstance(probe.expect, Serving))
    starts = (replace(probe, sequel=None) for probe in own or [built_in])
    known = replace(plan.targets[target.name], compiles_whole=True)
    return replace(plan, probes=(plan.probes[0], *starts), targets={target.name: known})


def start_models(
    job: BuildJob, image_id: str, plan: Plan, cache: Path, progress: Progress
) -> list[Check]:
    """`cache` fills /cache if it exists, and takes its files afterwards."""
    with Watch(progress) as watch:
        seen = observe(ContainerRunner(job.engine, image_id, cache=cache), plan, watch)
    (target,) = probed(plan, seen).values()
    return target.checks


def bake_target(
    job: BuildJob, image_id: str, target: Target, inputs: str, progress: Progress
) -> Started:
    plan = plan_of_starts(job, image_id, target, progress)
    cache = compiled_entry(inputs, None).with_suffix(".tar")  # A failed bake goes on from there.
    with progress.step(f"Baking {job.stack.name} on a virtual {target}"):
        card, *starts = start_models(job, image_id, plan, cache, progress)
    for check in starts:
        if check.outcome == "fail":
            message = f"nothing is baked: on a virtual {target}, {check.name} fails: {check.detail}"
            raise Broken(message, check.fix or "mend it, or remove `bake`.")
    if card.outcome != "pass" or not cache.is_file():
        cause = card.detail if card.outcome != "pass" else "its /cache could not be kept."
        raise Unavailable(f"{target} cannot be baked: {cause}", "mend that, or remove `bake`.")
    unfinished = [check for check in starts if check.outcome != "pass"]
    return Started(cache, [f"{c.name}: {c.detail.splitlines()[0]}" for c in unfinished])
