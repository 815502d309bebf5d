"""Just enough of a 64-bit ELF reader for probes, which may not bring a library."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link
_SHT_DYNAMIC, _SHT_DYNSYM, _DT_NEEDED = 6, 11, 1


def _entries(path: Path, section_type: int, layout: str) -> Iterator[tuple[int, int, bytes]]:
    """The first two fields of each entry in the sections of one type, with their string table."""
    with path.open("rb") as file:
        if file.read(5) != b"\x7fELF\x02":
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                start, count = struct.unpack_from("<Q12xH", data, 40)
                sections = list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))
                for kind, offset, size, link in sections:
                    if kind == section_type:
                        _, names_at, names_size, _ = sections[link]
                        names = data[names_at : names_at + names_size]
                        for first, second in struct.iter_unpack(
                            layout, data[offset : offset + size]
                        ):
                            yield first, second, names
            except (struct.error, IndexError):
                return  # The loader will say what is wrong with a damaged file.


def _string(names: bytes, at: int) -> str:
    return names[at : names.find(b"\0", at)].decode(errors="replace")


def needed_libraries(path: Path) -> set[str]:
    entries = _entries(path, _SHT_DYNAMIC, "<qQ")
    return {_string(names, at) for tag, at, names in entries if tag == _DT_NEEDED}


def symbols(path: Path, defined: bool) -> set[str]:
    """Those with a name. A library for aarch64 also lists some of its sections."""
    entries = _entries(path, _SHT_DYNSYM, "<I2xH16x")
    return {_string(names, at) for at, section, names in entries if at and bool(section) == defined}
