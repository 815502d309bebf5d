"""A user's model, from a folder or from the hub, with its weights or only their headers."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from smokehouse.errors import BadInput, SmokehouseError, Unavailable
from smokehouse.files import cache_folder, checksum_of, write_bytes
from smokehouse.parallel import in_threads
from smokehouse.portable.model_files import (
    CHECKPOINTS,
    CONFIG,
    DESCRIPTION,
    MOST_COMPUTED,
    NOT_FOR_CODE,
    SAFETENSORS,
    are_small,
    description_in,
    header_for,
    header_of,
    names_code,
    tensors_of,
    weights_in,
)
from smokehouse.stored import read_json

MAX_CONFIG_BYTES = 32 * 2**20  # A quantized model may list each of its layers.
_FILES_AT_ONCE = 8
_COMMIT = re.compile("[0-9a-f]{40}")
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


def _require_whole(path: Path) -> None:
    header, fix = header_of(path), "download it again."
    try:
        ends = [int(entry["data_offsets"][1]) for entry in tensors_of(header).values()]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadInput("it has no header that lists its tensors.", fix, path) from None
    size, whole = path.stat().st_size, len(header) + max(ends, default=0)
    if size not in (whole, len(header)):
        raise BadInput(f"it has {size:,} bytes, and its header says {whole:,}.", fix, path)


def launched_files(path: Path) -> Files:
    """What a virtual card reads of a model. A configuration that is named has no weights."""
    return files_of_model(path) | (weights_in(path) if path.is_dir() else {})


def _kept_header(header: bytes) -> Path:
    path = cache_folder() / "models" / hashlib.sha256(header).hexdigest()
    write_bytes(path, header)
    return path


def with_headers_only(files: Files) -> Files:
    """Nothing is read of the weights but their headers, so nothing else could show a short file."""
    weights = {name: path for name, path in files.items() if name.endswith(SAFETENSORS)}
    for path in weights.values():
        _require_whole(path)
    return files | {name: _kept_header(header_of(path)) for name, path in weights.items()}


def as_shipped(files: Files) -> Files:
    return files if are_small(files) else with_headers_only(files)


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
    fix = "check the network and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 to use what is cached."
    fix += f" If the hub refuses, {_LOG_IN}"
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
    import huggingface_hub as hub  # It is slow to import, and seldom needed.

    repository, _, revision = name.partition("@")
    with _asking_for(name):
        if hub.is_offline_mode() or _COMMIT.fullmatch(revision):
            path = hub.hf_hub_download(repository, CONFIG, revision=revision or None)
            return Path(path).parent.name
        # A download would fall back to the commit of an earlier day, if the hub did not answer.
        address = hub.hf_hub_url(repository, CONFIG, revision=revision or None)
        commit = str(hub.get_hf_file_metadata(address).commit_hash)
        hub.hf_hub_download(repository, CONFIG, revision=revision or None)  # for a day offline
        return commit


def _sizes_on_the_hub(repository: str, revision: str) -> dict[str, int]:
    """Of every file. A revision is a commit, so the list is asked for once."""
    from huggingface_hub import RepoFile, list_repo_tree

    path = cache_folder() / "models" / checksum_of(repository, revision)
    if not path.exists():
        listed = list_repo_tree(repository, revision=revision, recursive=True)
        sizes = {each.path: each.size for each in listed if isinstance(each, RepoFile)}
        write_bytes(path, json.dumps(sizes).encode())
    return dict(json.loads(path.read_bytes()))


def _download(repository: str, revision: str, files: Iterable[str]) -> None:
    """One by one. `snapshot_download` gives whatever is cached when the hub limits its rate."""
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, repository, revision=revision)
    list(in_threads(download, files, _FILES_AT_ONCE))


def download_description(name: str, revision: str) -> Path:
    """A folder in the hub's own cache. No pattern matches weights."""
    from huggingface_hub import hf_hub_download, is_offline_mode
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    repository = name.partition("@")[0]
    with _asking_for(name):
        folder = Path(hf_hub_download(repository, CONFIG, revision=revision)).parent
        if is_offline_mode():
            return folder
        files = partial(filter_repo_objects, list(_sizes_on_the_hub(repository, revision)))
        _download(repository, revision, files(allow_patterns=list(DESCRIPTION)))
        if names_code(description_in(folder).values()):
            _download(repository, revision, files(ignore_patterns=list(NOT_FOR_CODE)))
    return folder


def _header_on_the_hub(repository: str, revision: str, file: str) -> Path:
    """By a range request. A revision is a commit, so what was read of it stays true."""
    from huggingface_hub import parse_safetensors_file_metadata

    path = cache_folder() / "models" / checksum_of(repository, revision, file)
    if not path.exists():
        found = parse_safetensors_file_metadata(repository, file, revision=revision)
        entries = {
            name: {key: asdict(tensor)[key] for key in ("dtype", "shape", "data_offsets")}
            for name, tensor in found.tensors.items()
        }
        write_bytes(path, header_for({"__metadata__": found.metadata or {}, **entries}))
    return path


def download_weights(name: str, revision: str, folder: Path) -> Files:
    """Small ones come whole, into the `folder` of the description. Of others, the headers do."""
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        return as_shipped(weights_in(folder))
    repository = name.partition("@")[0]
    with _asking_for(name):
        everywhere = _sizes_on_the_hub(repository, revision)
        sizes = {file: size for file, size in everywhere.items() if "/" not in file}
        for pattern in CHECKPOINTS:
            files = sorted(file for file in sizes if fnmatch(file, pattern))
            indexes = [file for file in sizes if fnmatch(file, f"{pattern}.index.json")]
            if 0 < sum(sizes[file] for file in files) <= MOST_COMPUTED:
                _download(repository, revision, [*files, *indexes])
                return {file: folder / file for file in sorted([*files, *indexes])}
            if files and pattern.endswith(SAFETENSORS):
                _download(repository, revision, indexes)
                read = partial(_header_on_the_hub, repository, revision)
                headers = dict(zip(files, in_threads(read, files, _FILES_AT_ONCE), strict=True))
                return dict(sorted((headers | {file: folder / file for file in indexes}).items()))
    return {}
