"""A model's files, and their checksum. The probes and the gate must arrive at the same one."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

_CHUNK = 2**20
MOST_COMPUTED = 2**30  # bytes of weights that a virtual card computes with
SAFETENSORS = ".safetensors"
CHECKPOINTS = (f"*{SAFETENSORS}", "pytorch_model*.bin")  # A server takes the first that it finds.
_LENGTH = struct.Struct("<Q")  # of a header
_LONGEST_HEADER = 100_000_000  # as in the safetensors library
_OF_GIT_LFS = b"version https://git-lfs"  # A clone has this in place of a file that it left out.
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
    has_weights = any(path.suffix in _WEIGHTS and not is_hollow(path) for path in files_in(folder))
    return (folder / CONFIG).exists() and not has_weights


def checksum(folder: Path) -> str:
    return checksum_of_files({p.relative_to(folder).as_posix(): p for p in files_in(folder)})


def header_of(path: Path) -> bytes:
    """The start of a safetensors file, which lists its tensors. Any other file has none."""
    with path.open("rb") as stream:
        start = stream.read(_LENGTH.size + 1)
        if len(start) <= _LENGTH.size or not start.endswith(b"{"):
            return b""
        (length,) = _LENGTH.unpack(start[:-1])
        return start + stream.read(length - 1) if 0 < length <= _LONGEST_HEADER else b""


def tensors_of(header: bytes) -> dict[str, Any]:
    """Each one's `dtype`, `shape` and `data_offsets`."""
    listed = json.loads(header[_LENGTH.size :])
    return {name: entry for name, entry in listed.items() if name != "__metadata__"}


def header_for(entries: Mapping[str, object]) -> bytes:
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def is_hollow(path: Path) -> bool:
    """It is a header alone, which is all that travels of large weights."""
    return 0 < len(header_of(path)) == path.stat().st_size


def _is_a_pointer(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_OF_GIT_LFS)) == _OF_GIT_LFS


def are_small(weights: Mapping[str, Path]) -> bool:
    """Whether a virtual card can compute with them."""
    files = [path for name, path in weights.items() if name.endswith(_WEIGHTS)]
    size = sum(path.stat().st_size for path in files)
    return 0 < size <= MOST_COMPUTED and not any(map(is_hollow, files))


def weights_in(folder: Path) -> dict[str, Path]:
    """By name, with their index. Those in torch's format have no header, so they must be small."""
    for pattern in CHECKPOINTS:
        found = {path.name: path for path in folder.glob(pattern) if not _is_a_pointer(path)}
        if are_small(found) or any(name.endswith(SAFETENSORS) for name in found):
            found |= {path.name: path for path in folder.glob(f"{pattern}.index.json")}
            return dict(sorted(found.items()))
    return {}


def checksum_of_launched(files: Mapping[str, Path]) -> str:
    """Of large weights a virtual card reads only the headers."""
    if are_small(files):
        return checksum_of_files(files)
    headers = {name: header_of(path) for name, path in files.items() if name.endswith(SAFETENSORS)}
    rest = checksum_of_files({name: path for name, path in files.items() if name not in headers})
    return hashlib.sha256(ascii((rest, headers)).encode()).hexdigest() if headers else rest


def checksum_of_files(files: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, path in files.items():
        digest.update(ascii((name, path.stat().st_size)).encode())
        with path.open("rb") as stream:
            while chunk := stream.read(_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()
