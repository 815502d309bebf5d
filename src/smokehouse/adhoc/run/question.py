"""What a run is asked to serve: a model, the server's arguments and a number of cards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from smokehouse.adhoc.request import Request
from smokehouse.engines.vllm.remedies import Setup
from smokehouse.engines.vllm.requests import read_requests
from smokehouse.engines.vllm.serve_arguments import (
    OF_THE_ADDRESS,
    OF_THE_WEIGHTS,
    TENSOR_PARALLEL,
    ServeArguments,
)
from smokehouse.errors import BadInput
from smokehouse.models import Files, as_shipped, launched_files
from smokehouse.progress import Progress
from smokehouse.run.protocol import Request as OwnRequest
from smokehouse.run.serving import files_on_the_hub
from smokehouse.virtual_gpu.cards import MOST_CARDS


@dataclass(frozen=True)
class Question:
    model: str | None  # as it was named; None for the built-in one
    files: Files
    setup: Setup
    fix_seconds: float
    remarks: list[str] = field(default_factory=list)  # what was changed of the user's arguments
    requests: tuple[OwnRequest, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    deadline: float | None = None  # seconds without progress
    judge: Files = field(default_factory=dict)  # which depends on the stack; see judge_wheels.py


def _files_of(model: str, arguments: ServeArguments, progress: Progress) -> Files:
    path = Path(model).expanduser()
    if path.exists():
        return as_shipped(launched_files(path))
    if model.startswith((".", "/", "~")) or model.endswith(".json") or model.count("/") > 1:
        fix = "name a folder, a config.json, or a model on the hub such as Qwen/Qwen3-8B."
        raise BadInput(f"there is no {model}.", fix)
    with progress.step(f"Reading {model} on the hub"):
        return files_on_the_hub(model, arguments)


def make_question(
    request: Request,
    model: str | None,
    gpus: int | None,
    fix_seconds: float,
    progress: Progress,
    requests: Path | None = None,
) -> Question:
    if len(request.backends) > 1:
        raise BadInput("a run has one backend.", "give --backend once, and check again for each.")
    backend, dtype = next(iter(request.backends), None), request.dtype
    own_requests = read_requests(requests.expanduser()) if requests else ()
    model = model or request.arguments.get("--model") or request.model  # --config may name one.
    arguments, remarks = request.arguments.without("--model"), []
    if dropped := [f for f in (*OF_THE_ADDRESS, *OF_THE_WEIGHTS) if arguments.get(f) is not None]:
        remarks.append(f"It ran without {', '.join(dropped)}, for which a run has no use.")
    if dtype and arguments.get("--dtype") is None:
        arguments = arguments.setting("--dtype", dtype)
    gpus = arguments.cards if gpus is None else gpus
    if not 1 <= gpus <= MOST_CARDS:
        raise BadInput(f"a run cannot have {gpus} cards.", f"give it 1 to {MOST_CARDS}.")
    if gpus < arguments.cards:
        message = f"the arguments take {arguments.cards} cards, and --gpus gives {gpus}."
        raise BadInput(message, "make them agree.")
    if gpus > 1 == arguments.cards and arguments.get(TENSOR_PARALLEL) is None:
        arguments = arguments.setting(TENSOR_PARALLEL, gpus)
        remarks.append(f"It ran with {TENSOR_PARALLEL} {gpus}, to use every card.")
    files = _files_of(model, arguments, progress) if model else {}
    setup = Setup(arguments, gpus, backend)
    return Question(model, files, setup, fix_seconds, remarks, own_requests, request.variables)
