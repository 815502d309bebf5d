"""Run the probes in the image itself."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from smokehouse.errors import Unavailable
from smokehouse.image.contents import CACHE
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Container, Engine, NotStarted
from smokehouse.progress import Progress
from smokehouse.smoke.answers import known_after, launch_plans
from smokehouse.smoke.compiled import compiled_entry
from smokehouse.smoke.plan import (
    ARBITRARY_UID,
    ARGUMENTS,
    FOLDER,
    MODELS,
    Plan,
    longest_run,
    part_of,
)
from smokehouse.smoke.shipping import probe_files

MODELS_HINT = "A model is mounted from its `path`, which takes an engine on this machine."
_ANY_USER = f"{ARBITRARY_UID}:{ARBITRARY_UID}"
_BYTES_FOR_A_JOB = 6 * 2**30  # an engine's processes, and two of nvcc's on FlashInfer's sources


def _container(image_id: str) -> Container:
    return Container(image_id, ["python3", *ARGUMENTS, f"{FOLDER}/scratch"], (FOLDER, CACHE))


def run_in_containers(
    engine: Engine, image_id: str, stack: Stack, plan: Plan, gpus: list[str], progress: Progress
) -> str:
    """One container as the image's user; then, as any user, one with the machine's GPUs, and one
    with a virtual card for each target that the machine has no GPU of."""
    container = _container(image_id)
    with progress.step(f"Probing {stack.name}"):
        output = _run(engine, container, part_of(plan, ("import", "compile"), plan["targets"]))
    container = replace(container, user=_ANY_USER)
    forward = part_of(plan, ("forward",), known_after(plan, output))
    if forward["probes"]:
        with progress.step(f"Running {stack.name} on this machine's hardware"):
            output += _run_forward(engine, container, stack, forward, gpus)
    if plans := launch_plans(plan, output):
        with progress.step(f"Launching {stack.name} on virtual cards"):
            output += _run_launches(engine, image_id, plans, progress)
    return output


def _run_forward(
    engine: Engine, container: Container, stack: Stack, plan: Plan, gpus: list[str]
) -> str:
    container = replace(container, binds=_models(stack) if engine.is_local else {})
    try:
        if stack.is_gpu:
            return _run_with_gpus(engine, container, plan, gpus)
        return _run(engine, container, plan)
    except Unavailable as error:  # What the other containers show still stands.
        return f"\n{error.message}\n"


def _jobs(engine: Engine) -> int:
    return max(1, min(engine.cores, engine.memory // _BYTES_FOR_A_JOB))


def run_on_virtual_card(
    engine: Engine, image_id: str, plan: Plan, cache: Path, side_by_side: int = 1
) -> str:
    container = replace(_container(image_id), user=_ANY_USER, kept={CACHE: cache})
    return _run(engine, container, plan | {"compile_jobs": max(2, _jobs(engine) // side_by_side)})


def _run_launches(engine: Engine, image_id: str, plans: dict[str, Plan], progress: Progress) -> str:
    """Side by side, since most of a check keeps one core busy."""
    workers = min(_jobs(engine), len(plans))

    def launch(target: str) -> str:
        kept = compiled_entry(image_id, plans[target]["targets"][target]["card"])
        try:
            output = run_on_virtual_card(engine, image_id, plans[target], kept, workers)
        except Unavailable as error:
            return f"\n{error.message}\n"
        progress.note(f"{target} is done.")
        return output

    with ThreadPoolExecutor(workers) as pool:
        try:
            return "".join(pool.map(launch, plans))
        except BaseException:  # Ctrl-C reaches this thread alone.
            pool.shutdown(wait=False, cancel_futures=True)
            engine.end_runs()
            raise


def _run_with_gpus(engine: Engine, container: Container, plan: Plan, gpus: list[str]) -> str:
    """If the engine has none to give, the probes run without, and say why."""
    try:
        return _run(engine, replace(container, gpus=gpus), plan)
    except NotStarted as refusal:
        absence = {"no_gpus": f"the engine gives a container no GPU ({refusal.reason})"}
        targets = {name: known | absence for name, known in plan["targets"].items()}
        return _run(engine, container, plan | {"targets": targets})


def _models(stack: Stack) -> dict[str, Path]:
    paths = {name: stack.model_folder(name) for name, model in stack.models.items() if model.path}
    return {f"{MODELS}/{name}": path.resolve() for name, path in paths.items() if path.is_dir()}


def _run(engine: Engine, container: Container, plan: Plan) -> str:
    files = probe_files(plan) | {"scratch/": b""}
    return b"".join(engine.run(container, files, longest_run(plan))).decode(errors="replace")
