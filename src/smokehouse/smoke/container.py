"""Run the probes in the image itself."""

from dataclasses import replace
from pathlib import Path

from smokehouse.errors import Unavailable
from smokehouse.image.contents import CACHE
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Container, Engine, NotStarted
from smokehouse.progress import Progress
from smokehouse.smoke.answers import read_answers
from smokehouse.smoke.plan import (
    ARBITRARY_UID,
    ARGUMENTS,
    FOLDER,
    MODELS,
    Plan,
    longest_run,
    probe_files,
)

MODELS_HINT = "A model is mounted from its `path`, which takes an engine on this machine."


def run_in_containers(
    engine: Engine, image_id: str, stack: Stack, plan: Plan, gpus: list[str], progress: Progress
) -> str:
    """One container as the image's user; then one as any user, with the machine's GPUs."""
    early = [probe for probe in plan["probes"] if probe["rung"] != "forward"]
    late = [probe for probe in plan["probes"] if probe["rung"] == "forward"]
    container = Container(image_id, ["python3", *ARGUMENTS, f"{FOLDER}/scratch"], (FOLDER, CACHE))
    with progress.step(f"Probing {stack.name}"):
        output = _run(engine, container, plan | {"probes": early})
    targets = {name: probed.found for name, probed in read_answers(plan, output).items()}
    user = f"{ARBITRARY_UID}:{ARBITRARY_UID}"
    container = replace(container, user=user, binds=_models(stack) if engine.is_local else {})
    with progress.step(f"Running {stack.name} on this machine's hardware"):
        try:
            hardware = plan | {"targets": targets, "probes": late}
            if stack.is_gpu:
                return output + _run_with_gpus(engine, container, hardware, gpus)
            return output + _run(engine, container, hardware)
        except Unavailable as error:  # What the first container showed still stands.
            return f"{output}\n{error.message}\n"


def _run_with_gpus(engine: Engine, container: Container, plan: Plan, gpus: list[str]) -> str:
    """If the engine has none to give, the probes run without, and say why."""
    try:
        return _run(engine, replace(container, gpus=gpus), plan)
    except NotStarted as refusal:
        absence = {"no_gpus": f"the engine gives a container no GPU ({refusal.reason})"}
        targets = {name: known | absence for name, known in plan["targets"].items()}
        return _run(engine, container, plan | {"targets": targets})


def _models(stack: Stack) -> dict[str, Path]:
    paths = {name: stack.model_folder(name) for name in stack.models}
    return {f"{MODELS}/{name}": path.resolve() for name, path in paths.items() if path.is_dir()}


def _run(engine: Engine, container: Container, plan: Plan) -> str:
    files = probe_files(plan) | {"scratch/": b""}
    return b"".join(engine.run(container, files, longest_run(plan))).decode(errors="replace")
