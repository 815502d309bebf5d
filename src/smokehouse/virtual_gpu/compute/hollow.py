"""A safetensors file that is a header alone is read as one whose large tensors are zero.

So a server's own loader meets each tensor's name, shape and type, and no byte is moved.
"""

from __future__ import annotations

import functools
import math
import mmap
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...portable.model_files import header_of, is_hollow, tensors_of
from .zeros import FEWEST_WEIGHTS

_LARGEST_TENSOR = 2**37  # bytes
_MAP_NORESERVE = 0x4000
_zeros: list[Tensor] = []  # one, once a hollow file was opened


def _all_zeros() -> Tensor:
    """Addresses that every large tensor shares. They take no memory."""
    if not _zeros:
        pages = mmap.mmap(-1, _LARGEST_TENSOR, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        _zeros.append(torch.frombuffer(pages, dtype=torch.uint8))
    return _zeros[0]


def is_from_a_hollow_file(tensor: Tensor) -> bool:
    return any(0 <= tensor.data_ptr() - each.data_ptr() < _LARGEST_TENSOR for each in _zeros)


def _dtype_of(name: str) -> Any:
    if name == "F8_E8M0":  # which the library reads, and leaves out of its table
        return torch.float8_e8m0fnu
    return sys.modules["safetensors.torch"]._TYPES[name]


class HollowFile:
    """As much of `safe_open` as loaders use."""

    def __init__(self, path: Path) -> None:
        self._tensors = tensors_of(header_of(path))

    def __enter__(self) -> HollowFile:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"a header alone cannot answer `{name}`")

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    def offset_keys(self) -> list[str]:
        return sorted(self._tensors, key=lambda name: self._tensors[name]["data_offsets"])

    def metadata(self) -> dict[str, str]:
        return {"format": "pt"}

    def get_tensor(self, name: str) -> Tensor:
        entry = self._tensors[name]
        dtype, shape = _dtype_of(entry["dtype"]), entry["shape"]
        count = math.prod(shape)
        if count < FEWEST_WEIGHTS:
            return torch.full(shape, int(dtype.is_floating_point), device="cpu").to(dtype)
        return _all_zeros()[: count * dtype.itemsize].view(dtype).view(shape)


def join(library: Any) -> None:
    """The library is `safetensors.torch`."""
    open_whole = library.safe_open

    @functools.wraps(open_whole, updated=())
    def safe_open(filename: Any, *positional: Any, **named: Any) -> Any:
        if Path(filename).is_file() and is_hollow(Path(filename)):
            return HollowFile(Path(filename))
        return open_whole(filename, *positional, **named)

    library.safe_open = safe_open
