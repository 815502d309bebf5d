"""A package's files, whether they lie in a wheel or are installed."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol
from zipfile import ZipInfo

from smokehouse.facts.archive import (
    MAX_READ_BYTES,
    Unpacking,
    deflate,
    deflated,
    inflated,
    members_of,
    text_of,
)
from smokehouse.facts.model import Damaged
from smokehouse.files import chunks_of


class Readable(Protocol):
    size: int

    def read(self, offset: int, length: int) -> bytes: ...
    def read_far(self, offset: int, length: int) -> bytes: ...
    def close(self) -> None: ...


class Member(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def checksum(self) -> int: ...
    @property
    def size(self) -> int: ...
    def deflated(self) -> bytes: ...
    def text(self) -> str: ...
    def pieces(self) -> Iterator[bytes]: ...
    def open(self) -> Readable: ...


class Zipped(NamedTuple):
    wheel: IO[bytes]
    entry: ZipInfo

    @property
    def name(self) -> str:
        return self.entry.filename

    @property
    def checksum(self) -> int:
        return self.entry.CRC

    @property
    def size(self) -> int:
        return max(self.entry.file_size, self.entry.compress_size)

    def deflated(self) -> bytes:
        return deflated(self.wheel, self.entry)

    def text(self) -> str:
        return text_of(self.wheel, self.entry)

    def pieces(self) -> Iterator[bytes]:
        return inflated(self.wheel, self.entry)

    def open(self) -> Readable:
        return Unpacking(self.wheel, self.entry)


def members_in(wheel: IO[bytes], size: int) -> list[Zipped]:
    return [Zipped(wheel, entry) for entry in members_of(wheel, size)]


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self.size = path.stat().st_size

    def read(self, offset: int, length: int) -> bytes:
        if length > MAX_READ_BYTES or min(offset, length) < 0 or offset + length > self.size:
            raise Damaged("a table lies outside the file, or is too large")
        return os.pread(self._file.fileno(), length, offset)

    read_far = read

    def close(self) -> None:
        self._file.close()


class OnDisk(NamedTuple):
    name: str
    checksum: int
    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def deflated(self) -> bytes:
        return deflate(self.path.read_bytes())

    def text(self) -> str:
        return self.path.read_text(encoding="utf-8-sig", errors="replace")

    def pieces(self) -> Iterator[bytes]:
        return chunks_of(self.path)

    def open(self) -> Readable:
        return _OpenFile(self.path)


class InMemory(NamedTuple):
    """A Python file."""

    name: str
    data: bytes

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.data)

    @property
    def size(self) -> int:
        return len(self.data)

    def deflated(self) -> bytes:
        return deflate(self.data)

    def text(self) -> str:
        return self.data.decode("utf-8-sig", "replace")

    def pieces(self) -> Iterator[bytes]:
        yield self.data

    def open(self) -> Readable:
        raise Damaged(f"{self.name} is not a library")
