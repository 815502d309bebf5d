"""A model's files, and their checksum. The probes and the gate must arrive at the same one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_CHUNK = 2**20
_MOST_LAUNCHED = 2**30  # bytes of weights that a virtual card computes with
CONFIG = "config.json"
TOKENIZERS = (
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("*.model", "*.spm", "tokenizer.model.v*", "*.tiktoken", "tekken.json"),
)
# All that a server reads but the weights.
DESCRIPTION = (
    *("*config.json", "[0-9]*_*/*config.json", "config_*.json", "modules.json", "params.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*", *TOKENIZERS),
    *("*chat_templates/*.jinja", "*.codes", "*-vocab.json"),
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".npz")
# A model's own code may read any file. These it is taken not to read: weights, and documentation.
NOT_FOR_CODE = (
    *(f"*{suffix}" for suffix in _WEIGHTS),
    *("*.onnx*", "*.h5", "*.msgpack", "*.ckpt", "*.ot", "*.tflite", "*.index.json"),
    *("*.md", "*.pdf", "*.png", "*.jp*g", "*.gif", "*.mp[34]", "*.wav"),
)


def files_in(folder: Path) -> Iterator[Path]:
    """In a fixed order. Hidden ones are the bookkeeping of git and of download tools."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from files_in(path)


def names_code(files: Iterable[Path]) -> bool:
    return any(b'"auto_map"' in path.read_bytes() for path in files if path.name.endswith(CONFIG))


def description_in(folder: Path) -> dict[str, Path]:
    """By name."""
    found = {path for pattern in DESCRIPTION for path in folder.glob(pattern) if path.is_file()}
    if names_code(found):
        found.update(path for path in files_in(folder) if not any(map(path.match, NOT_FOR_CODE)))
    return {path.relative_to(folder).as_posix(): path for path in sorted(found)}


def lacks_weights(folder: Path) -> bool:
    """A folder of another kind than the hub's is left for vLLM to judge."""
    has_weights = any(path.suffix in _WEIGHTS for path in files_in(folder))
    return (folder / CONFIG).exists() and not has_weights


def checksum(folder: Path) -> str:
    return checksum_of_files({p.relative_to(folder).as_posix(): p for p in files_in(folder)})


def small_weights_in(folder: Path) -> dict[str, Path]:
    """By name. There are none if they are too large for a virtual card."""
    found = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    if not 0 < sum(path.stat().st_size for path in found) <= _MOST_LAUNCHED:
        return {}
    return {path.name: path for path in sorted([*found, *folder.glob("*.index.json")])}


def checksum_of_launched(folder: Path, has_expectation: bool) -> str:
    (folder / CONFIG).stat()  # A folder without one holds no model.
    weights = small_weights_in(folder) if has_expectation else {}
    return checksum_of_files(description_in(folder) | weights)


def checksum_of_files(files: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, path in files.items():
        digest.update(ascii((name, path.stat().st_size)).encode())
        with path.open("rb") as stream:
            while chunk := stream.read(_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()
