"""A user's model without its weights: from a folder, a configuration or Hugging Face's hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from smokehouse.errors import BadInput, SmokehouseError, Unavailable
from smokehouse.portable.model_files import (
    CONFIG,
    DESCRIPTION,
    NOT_FOR_CODE,
    description_in,
    names_code,
    small_weights_in,
)
from smokehouse.stored import read_json

MAX_CONFIG_BYTES = 32 * 2**20  # A quantized model may list each of its layers.
MAX_BYTES = 256 * 2**20
_SIZES = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "max_position_embeddings"),
)
_GET_IT_AGAIN = "take the file from the model's repository again, as it is."

Files = dict[str, Path]  # by their names in the model's folder
_LOG_IN = "set HF_TOKEN, or run `hf auth login`; or save its config.json, and name that."


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path, MAX_CONFIG_BYTES, _GET_IT_AGAIN)
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        message = "it has no `model_type`, so it is no model's configuration."
        raise BadInput(message, _GET_IT_AGAIN, path)
    for key in _SIZES:
        value = config.get(key)
        if isinstance(value, (str, float, bool)) or (isinstance(value, int) and value < 1):
            raise BadInput(f"`{key}` is {value!r}.", "make it a whole number above 0.", path)
    return config


def files_of_model(path: Path) -> Files:
    """Of a folder, or of a configuration. One by another name than config.json stands alone."""
    if path.is_file() and path.name != CONFIG:
        read_config(path)
        return {CONFIG: path}
    folder = path.parent if path.is_file() else path
    if not (folder / CONFIG).is_file():
        fix = "name a model in Hugging Face's layout. GGUF files cannot be run without weights."
        raise BadInput(f"there is no {CONFIG} in {folder}.", fix)
    read_config(folder / CONFIG)
    files = description_in(folder)
    if sum(file.stat().st_size for file in files.values()) > MAX_BYTES:
        message = f"its configuration and tokenizer have more than {MAX_BYTES >> 20} MiB."
        raise BadInput(message, "move what is not the model's out of the folder.", folder)
    return files


def launched_files(path: Path, has_expectation: bool) -> Files:
    """What the launch rung reads of a stack's own model."""
    return files_of_model(path) | (small_weights_in(path) if has_expectation else {})


def _explained(name: str, error: BaseException) -> SmokehouseError:
    from huggingface_hub import errors

    cause = error.__cause__ or error  # With nothing cached, the library wraps what the hub said.
    for each in (error, cause):
        if isinstance(each, errors.GatedRepoError):
            return BadInput(f"{name} is gated.", f"accept its terms on the hub, and {_LOG_IN}")
        if isinstance(each, errors.RevisionNotFoundError):
            return BadInput(f"the hub has no revision {name}.", "correct what follows the @.")
        if isinstance(each, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            message = f"{name} is neither a path here nor a model that the hub shows you."
            return BadInput(message, f"correct the name. If it is private, {_LOG_IN}")
        if isinstance(each, errors.RemoteEntryNotFoundError):
            return BadInput(f"{name} has no {CONFIG}.", "name a model in Hugging Face's layout.")
    reason = " ".join(str(cause).split())[:300]
    fix = f"check the network and HF_ENDPOINT. If the hub refuses, {_LOG_IN}"
    return Unavailable(f"the hub does not give {name}: {reason}", fix)


@contextmanager
def _asking_for(name: str) -> Iterator[None]:
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    try:
        yield
    except Exception as error:  # noqa: BLE001 - its HTTP client's errors share no base with its own
        raise _explained(name, error) from None


def revision_of(name: str) -> str:
    """The commit that `org/model`, or `org/model@branch`, is at."""
    from huggingface_hub import hf_hub_download  # It is slow to import, and seldom needed.

    repository, _, revision = name.partition("@")
    with _asking_for(name):
        return Path(hf_hub_download(repository, CONFIG, revision=revision or None)).parent.name


def download_description(name: str, revision: str) -> Path:
    """A folder in the hub's own cache. No pattern matches weights."""
    from huggingface_hub import snapshot_download

    download = partial(snapshot_download, name.partition("@")[0], revision=revision)
    with _asking_for(name):
        folder = Path(str(download(allow_patterns=list(DESCRIPTION))))
        if names_code(description_in(folder).values()):
            download(ignore_patterns=list(NOT_FOR_CODE))
    return folder
