"""A package's files, in a wheel or on disk. A wheel's are inflated no further than is read."""

import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol
from zipfile import ZipInfo

from isal import isal_zlib

from smokehouse.facts.deflate_tail import INFLATE_ERROR, End
from smokehouse.facts.model import Damaged
from smokehouse.files import chunks_of

MAX_MEMBERS = 500_000
MAX_MEMBER_BYTES = 8 * 2**30
MAX_WHEEL_RATIO = 100  # of all members to the wheel
MAX_READ_BYTES = 128 * 2**20  # of one table or one source file
MAX_PYTHON_BYTES = 8 * 2**20  # A larger module is generated data, and is not followed.
_CHUNK = 2**18
_FIRST_END, _LONGEST_END = 600_000, 2**28


def members_of(wheel: Any, size: int) -> list[zipfile.ZipInfo]:
    """The files, in the order of their bytes."""
    return [member for member in entries_of(wheel, size) if not member.filename.endswith("/")]


def entries_of(wheel: Any, size: int) -> list[zipfile.ZipInfo]:
    try:
        members = zipfile.ZipFile(wheel).infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, OverflowError) as error:
        raise Damaged(f"not a zip archive ({error})") from None
    if len(members) > MAX_MEMBERS:
        raise Damaged(f"more than {MAX_MEMBERS:,} members")
    if sum(member.file_size for member in members) > MAX_WHEEL_RATIO * size + 2**26:
        raise Damaged(f"it inflates to more than {MAX_WHEEL_RATIO} times its size")
    if any(not 0 <= m.header_offset <= size or m.file_size > MAX_MEMBER_BYTES for m in members):
        raise Damaged(f"a member lies outside the archive, or is over {MAX_MEMBER_BYTES >> 30} GiB")
    return sorted(members, key=lambda member: member.header_offset)


def data_offset(wheel: IO[bytes], member: zipfile.ZipInfo) -> int:
    wheel.seek(member.header_offset)
    header = wheel.read(30)
    if len(header) < 30 or header[:4] != b"PK\3\4" or member.compress_type not in (0, 8):
        raise Damaged(f"{member.filename} is not a stored or deflated member")
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", header[26:])))


def _read_at(wheel: IO[bytes], offset: int, length: int) -> bytes:
    wheel.seek(offset)
    return wheel.read(length)


def inflated(wheel: IO[bytes], member: zipfile.ZipInfo) -> Iterator[bytes]:
    """As zipfile would, but with ISA-L's faster inflater."""
    end = data_offset(wheel, member) + member.compress_size
    inflater = isal_zlib.decompressobj(-15) if member.compress_type else None
    left, size, crc = member.compress_size, 0, 0
    while left and (data := _read_at(wheel, end - left, min(left, _CHUNK))):
        left -= len(data)
        while data:
            try:
                piece = inflater.decompress(data, 16 * _CHUNK) if inflater else data
            except INFLATE_ERROR as error:
                raise Damaged(f"{member.filename} does not inflate ({error})") from None
            data = inflater.unconsumed_tail if inflater and not inflater.eof else b""
            if inflater and not (data or left):
                piece += inflater.flush()
            size, crc = size + len(piece), isal_zlib.crc32(piece, crc)
            if size > member.file_size or (size == member.file_size and crc != member.CRC):
                raise Damaged(f"{member.filename} has a wrong size or CRC")
            yield piece
    if size != member.file_size:
        raise Damaged(f"{member.filename} is cut short")


def text_of(wheel: IO[bytes], member: zipfile.ZipInfo) -> str:
    if member.file_size > MAX_READ_BYTES:
        raise Damaged(f"{member.filename} is over {MAX_READ_BYTES >> 20} MiB")
    return b"".join(inflated(wheel, member)).decode("utf-8-sig", "replace")


def deflated(wheel: IO[bytes], member: zipfile.ZipInfo) -> bytes:
    """As it lies in the wheel, unless it is stored there."""
    data = _read_at(wheel, data_offset(wheel, member), member.compress_size)
    return data if member.compress_type else deflate(data)


def deflate(data: bytes) -> bytes:
    return isal_zlib.compress(data, 1, wbits=-15)


def deflated_text(data: bytes) -> str:
    try:
        inflated = isal_zlib.decompressobj(-15).decompress(data, MAX_PYTHON_BYTES)
    except INFLATE_ERROR as error:
        raise Damaged(f"it does not inflate ({error})") from None
    return inflated.decode("utf-8-sig", "replace")


class Unpacking:
    """Random access to a member. What has been inflated waits on disk, not in memory."""

    def __init__(self, wheel: IO[bytes], member: zipfile.ZipInfo) -> None:
        self.size = member.file_size
        self._wheel, self._member = wheel, member
        self._pieces, self._length = inflated(wheel, member), 0
        self._file = tempfile.SpooledTemporaryFile(2**22)  # noqa: SIM115 - see close
        self._end, self._end_data = End(b"", 0), b""

    def read(self, offset: int, length: int) -> bytes:
        if length > MAX_READ_BYTES or min(offset, length) < 0 or offset + length > self.size:
            raise Damaged("a table lies outside the file, or is too large")
        self._file.seek(self._length)
        while self._length < offset + length:
            self._length += self._file.write(next(self._pieces))
        self._file.seek(offset)
        return self._file.read(length)

    def read_far(self, offset: int, length: int) -> bytes:
        """As `read`, but what lies near the end is reached from there. No CRC covers that."""
        from_end = self.size - offset
        is_nearer = length <= from_end < min(offset - self._length, _LONGEST_END)
        while is_nearer and self._member.compress_type:
            if (found := self._end.read(from_end, length)) is not None:
                return found
            if not self._lengthen_end(from_end):
                break
        return self.read(offset, length)

    def _lengthen_end(self, from_end: int) -> bool:
        have, whole = len(self._end_data), self._member.compress_size
        # Enough, at the rate so far, to get well before the place; but the rate may change.
        estimate = have * (from_end + 2**21) // max(self._end.length, 1)
        more = max(_FIRST_END, min(estimate, 8 * have) - have, have // 2)
        if have + more > min(whole // 3, _LONGEST_END // 2):
            return False
        start = data_offset(self._wheel, self._member) + whole - have - more
        self._end_data = _read_at(self._wheel, start, more) + self._end_data
        if (longer := End(self._end_data, 2 * _LONGEST_END)).length:
            self._end.close()
            self._end = longer
        return True

    def close(self) -> None:
        self._end.close()
        self._file.close()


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
