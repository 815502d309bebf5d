"""What a run is asked to serve: a model, the server's arguments and a number of cards."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from smokehouse.engines.vllm.remedies import Setup
from smokehouse.engines.vllm.serve_arguments import (
    OURS,
    SECRETS,
    TENSOR_PARALLEL,
    ServeArguments,
    parse_serve_arguments,
)
from smokehouse.errors import BadInput
from smokehouse.models.hub import download_description, revision_of
from smokehouse.models.local import MAX_BYTES, Files, files_of_model
from smokehouse.probes.model_files import files_in
from smokehouse.progress import Progress
from smokehouse.virtual_gpu.cards import MOST_CARDS

_LOOKS_LIKE_A_FILE = re.compile(r".*/.*|.+\.(jinja2?|json|ya?ml|py|txt)")


@dataclass(frozen=True)
class Serving:
    model: str | None  # as it was named; None for the built-in one
    files: Files
    setup: Setup
    fix_seconds: float
    remarks: list[str] = field(default_factory=list)  # what was changed of the user's arguments


def _files_of(model: str, progress: Progress) -> Files:
    path = Path(model).expanduser()
    if path.exists():
        return files_of_model(path)
    if model.startswith((".", "/", "~")) or model.endswith(".json") or model.count("/") > 1:
        fix = "name a folder, a config.json, or a model on the hub such as Qwen/Qwen3-8B."
        raise BadInput(f"there is no {model}.", fix)
    with progress.step(f"Reading {model} on the hub"):
        return files_of_model(download_description(model, revision_of(model)))


def make_serving(
    model: str | None,
    text: str,
    gpus: int | None,
    dtype: str | None,
    backend: str | None,
    fix_seconds: float,
    progress: Progress,
) -> Serving:
    arguments, remarks = parse_serve_arguments(text), []
    if dropped := [flag for flag in (*OURS, *SECRETS) if arguments.get(flag) is not None]:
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
    setup = Setup(arguments.without(*SECRETS), gpus, backend)
    return Serving(model, _files_of(model, progress) if model else {}, setup, fix_seconds, remarks)


def with_files_attached(arguments: ServeArguments) -> tuple[ServeArguments, Files]:
    """A chat template or an adapter that the arguments name must travel to where the server is."""
    words = []
    attached: Files = {}
    for number, word in enumerate(arguments.words):
        before, equals, value = word.rpartition("=")
        path = Path(value)
        if _LOOKS_LIKE_A_FILE.fullmatch(value) and len(value) < 250 and path.exists():
            name = f"given/{number}/{path.resolve().name}"
            word = f"{before}{equals}@PROBES@/{name}"
            if path.is_dir():
                attached |= {f"{name}/{each.relative_to(path)}": each for each in files_in(path)}
            else:
                attached[name] = path
        words.append(word)
    if sum(path.stat().st_size for path in attached.values()) > 4 * MAX_BYTES:
        message = f"the files that the arguments name have more than {4 * MAX_BYTES >> 30} GiB."
        raise BadInput(message, "name a copy that has no model's weights.")
    return replace(arguments, words=tuple(words)), attached
