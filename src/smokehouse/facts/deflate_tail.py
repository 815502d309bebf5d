"""Inflate the end of a deflate stream without its start.

A library keeps its section headers, and often its string table, after hundreds of megabytes of
kernels. A stream can be entered at any block: the block is found by trial, and the 32 KiB of
history that it may copy from is unknown. So the end is inflated twice, over two histories that
differ in every byte. Bytes on which both agree did not come from that history, and are exact.
"""

import contextlib
import itertools
import re
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO

from isal import isal_zlib

INFLATE_ERROR: type[Exception] = isal_zlib.error  # type: ignore[assignment]
_HISTORY = 2**15
_STORED_HISTORY = b"\0\x00\x80\xff\x7f"  # the header of a stored block of that length
_STEP = 2**18
_TRIALS = 16
_SEARCHED = 2**17  # compressed bytes; compressors end a block well within that
# The start of a block that has its own codes, is not the last, and copies from far back, as nearly
# all do. One that is missed only moves the way in.
_BLOCK_START = re.compile(
    b"[%b](?=[%b])"
    % (
        re.escape(bytes(range(4, 240, 8))),
        re.escape(bytes(n for n in range(256) if n & 31 in (28, 29))),
    )
)
# The share of the code space that a code of each length takes, in 128ths. Length 0 means no code.
_SHARE_OF_ONE = (0, 64, 32, 16, 8, 4, 2, 1)
# The same for four lengths of three bits each, looked up by their twelve bits.
_SHARE = [sum(four) for four in itertools.product(_SHARE_OF_ONE, repeat=4)]
# Whole blocks, as (bits, their number), with which a stream is made to start on any bit.
_EMPTY_BLOCK, _ONE_BYTE_BLOCK = (0b010, 10), (0b111111111_010, 19)


class End:
    """The end of a stream, from its last compressed bytes. It is empty if there is no way in."""

    def __init__(self, data: bytes, most: int) -> None:
        self._most = most
        self._stream = b""
        self._first: IO[bytes] | None = None
        self._second: IO[bytes] | None = None
        self.length = 0
        for byte, bit in itertools.islice(_plausible_blocks(data[:_SEARCHED]), _TRIALS):
            self._stream = _entered(data, byte, bit)
            if first := self._inflate(b"\0"):
                self._first, self.length = first, first.tell()
                break

    def read(self, from_end: int, length: int) -> bytes | None:
        """None if these bytes lie before what was inflated, or depend on what does."""
        if not self._first or from_end > self.length:
            return None
        self._second = self._second or self._inflate(b"\xff")
        readings = []
        for output in filter(None, (self._first, self._second)):
            output.seek(self.length - from_end)
            readings.append(output.read(length))
        return readings[0] if readings[1:] == readings[:1] else None

    def close(self) -> None:
        for output in filter(None, (self._first, self._second)):
            output.close()

    def _inflate(self, history: bytes) -> IO[bytes] | None:
        inflater = isal_zlib.decompressobj(-15)
        inflater.decompress(_STORED_HISTORY + history * _HISTORY)
        output = tempfile.SpooledTemporaryFile(_STEP * 16)  # noqa: SIM115 - see close
        with contextlib.suppress(INFLATE_ERROR):
            for at in range(0, len(self._stream), _STEP):
                if inflater.eof or output.tell() > self._most:
                    break
                data = self._stream[at : at + _STEP]
                while data and not inflater.eof:
                    output.write(inflater.decompress(data, _STEP * 16))
                    data = inflater.unconsumed_tail
            else:
                output.write(inflater.flush())
                if inflater.eof and not inflater.unused_data:
                    return output
        output.close()
        return None


def _plausible_blocks(data: bytes) -> Iterator[tuple[int, int]]:
    step, header = 2**12, 2**9
    for start in range(0, len(data) - header, step):
        number = int.from_bytes(data[start : start + step + header], "little")
        for bit in range(8):
            shifted = (number >> bit).to_bytes(step + header, "little")
            for found in _BLOCK_START.finditer(shifted, 0, step):
                at = found.start()
                if _has_complete_code(shifted[at : at + 10]) and _begins(shifted[at : at + header]):
                    yield start + at, bit


def _has_complete_code(header: bytes) -> bool:
    """A block starts with the lengths of a prefix code, and by chance these rarely add up."""
    bits = int.from_bytes(header, "little") >> 13
    n = bits >> 4 & (1 << 3 * (4 + (bits & 15))) - 1
    return (
        _SHARE[n & 4095]
        + _SHARE[n >> 12 & 4095]
        + _SHARE[n >> 24 & 4095]
        + _SHARE[n >> 36 & 4095]
        + _SHARE[n >> 48]
        == 128
    )


def _begins(data: bytes) -> bool:
    try:
        zlib.decompressobj(-15).decompress(data, 1)  # By its first byte all codes are checked.
    except zlib.error as error:
        return "too far back" in str(error)
    return True


def _entered(data: bytes, byte: int, bit: int) -> bytes:
    """Shifting the bits would misalign stored blocks, so blocks are put in front instead."""
    prefix, length = _ONE_BYTE_BLOCK if bit % 2 else (0, 0)
    while length % 8 != bit:
        prefix, length = prefix | _EMPTY_BLOCK[0] << length, length + _EMPTY_BLOCK[1]
    prefix |= data[byte] >> bit << length
    return prefix.to_bytes(length // 8 + 1, "little") + memoryview(data)[byte + 1 :]
