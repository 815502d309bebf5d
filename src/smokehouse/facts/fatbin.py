"""The architectures in a `.nv_fatbin` section.

It is a row of units, one for each compiled source file, and a unit is a row of entries. Only
their headers are read, so compressed code needs no decompressing. NVIDIA does not document the
layout; the tests compare it with cuobjdump.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from smokehouse.facts.archive import Readable
from smokehouse.facts.model import Code, Damaged, Units

MAX_HEADERS = 1_000_000
_MAGIC = 0xBA55ED50
_UNIT = struct.Struct("<I2xHQ")  # magic, header size, body size
# kind, header size, payload size, minor and major version, architecture, flags
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_PTX, _MACHINE_CODE = 1, 2
_ONLY_THIS_CHIP, _ONLY_THIS_FAMILY = 0x100000, 0x200000


def read_units(file: Readable, start: int, size: int) -> tuple[Units, ...]:
    found: Counter[tuple[Code, ...]] = Counter()
    budget = iter(range(MAX_HEADERS))
    at, end = start, start + size
    while at + _UNIT.size <= end:
        _spend(budget)
        magic, header, body = _UNIT.unpack(file.read(at, _UNIT.size))
        if magic == 0:
            at += 4  # padding
            continue
        if magic != _MAGIC or header < _UNIT.size or at + header + body > end:
            raise Damaged(f"its fatbin is corrupt at byte {at - start}")
        if codes := tuple(sorted(set(_codes(file, at + header, at + header + body, budget)))):
            found[codes] += 1
        at += header + body
    return tuple(Units(codes, number) for codes, number in found.most_common())


def _spend(budget: Iterator[int]) -> None:
    if next(budget, None) is None:
        raise Damaged(f"its fatbin has more than {MAX_HEADERS:,} headers")


def _codes(file: Readable, at: int, end: int, budget: Iterator[int]) -> Iterator[Code]:
    while at < end:
        _spend(budget)
        kind, header, payload, minor, major, arch, flags = _ENTRY.unpack(file.read(at, _ENTRY.size))
        at += header + payload
        if header < _ENTRY.size or at > end:
            raise Damaged("an entry of its fatbin overruns its unit")
        if kind == _PTX:
            yield Code(arch, _suffix(flags), major * 10 + minor)
        elif kind == _MACHINE_CODE:
            yield Code(arch, _suffix(flags), 0)


def _suffix(flags: int) -> Literal["", "a", "f"]:
    """As in sm_90a and sm_100f."""
    if flags & _ONLY_THIS_CHIP:
        return "a"
    if flags & _ONLY_THIS_FAMILY:
        return "f"
    return ""
