"""A shared library's needs, symbols, kernels and op names.

The tables are unpacked in bulk: pyelftools takes seconds for each of torch's libraries.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from smokehouse.facts.archive import Readable
from smokehouse.facts.fatbin import read_units
from smokehouse.facts.model import Damaged, Library

SYMBOL = struct.Struct("<IBBHQQ")  # name, info, other, section, value, size
MAX_NAME = 2**16
SYSTEM_VERSION = re.compile(r"(GLIBC|GLIBCXX|CXXABI|GCC|G?OMP|ZLIB)_")
FOREIGN = "is built for"

_MAGIC, _HEADER_BYTES = b"\x7fELF", 64
_64_BITS, _SHARED_OBJECT = 2, 3
_PROCESSORS = {
    3: "32-bit x86",
    21: "POWER",
    22: "IBM Z",
    40: "32-bit ARM",
    62: "x86_64",
    183: "aarch64",
}
_OTHER_SYSTEMS = {
    b"\xcf\xfa\xed\xfe": "macOS",
    b"\xca\xfe\xba\xbe": "macOS",
    b"MZ\x90\0": "Windows",
}
# A wheel cannot hold a link, so libfoo.so may be a linker script, or the name of libfoo.so.1.
_FOR_THE_LINKER = re.compile(rb"\b(INPUT|GROUP) ?\(|GNU ld script|\A[\w./+-]+\.so[.\d]*\s*\Z")
_DYNAMIC, _DYNSYM, _VERNEED, _VERSYM = 6, 11, 0x6FFFFFFE, 0x6FFFFFFF
_DT_NEEDED, _DT_SONAME = 1, 14
_LOCAL, _GLOBAL = 0, 1
_DEEP = 2**24
_LIBRARY_NAME = re.compile(rb"\0([\w.+-]{1,99}\.so(?:\.\d+)*)(?=\0)")
_REGISTERS_OPS = re.compile(r"_ZN5torch7Library|(aoti_)?torch_library_(def|impl)")
# No note in an ELF file gives its ISA. These are the EVEX forms of vmovups, vmovaps and vmovdq*
# on zmm registers, which any AVX-512 code is full of.
_AVX512_MOVE = re.compile(
    rb"\x62[\xf1\xd1\x71\x51][\x7c\x7d\x7e\xfd\xfe]\x48[\x10\x11\x28\x29\x6f\x7f]"
)
# A schema, or a bare name as in `def("name", &function)`.
_WORD = re.compile(rb"(?<![\w.])(?:\w+::)?([A-Za-z_]\w{1,80})(?:\.\w+)?(?:\0|\s*\([\w\s*)])")


class Tables(NamedTuple):
    """What the dynamic loader reads."""

    symbols: bytes
    strings: bytes
    symbol_versions: bytes
    version_needs: bytes
    needed: list[str]
    soname: str


class Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


def is_shared_library(file: Readable) -> bool:
    return file.size >= _HEADER_BYTES and file.read(0, 4) == _MAGIC


def defect_of(file: Readable, wanted: str) -> str | None:
    """Why a file that is named as a library would not load on Linux with the wanted processor."""
    if not file.size:
        return "is empty"
    start = file.read(0, min(file.size, 512))
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file that it points to"
    if _FOR_THE_LINKER.search(start):
        return None
    if start[:4] in _OTHER_SYSTEMS:
        return f"{FOREIGN} {_OTHER_SYSTEMS[start[:4]]}"
    if not is_shared_library(file):
        return "is not a shared library"
    byte_order = "<" if start[5] == 1 else ">"
    kind, processor = struct.unpack_from(f"{byte_order}HH", start, 16)
    built_for = _PROCESSORS.get(processor, "another processor")
    if built_for != wanted or start[4] != _64_BITS:
        return f"{FOREIGN} {built_for}, not for {wanted}".replace("_", "-")
    return None if kind == _SHARED_OBJECT else "is not a shared library"


def string_at(strings: bytes, at: int) -> str:
    if (end := strings.find(b"\0", at, at + MAX_NAME)) < 0:
        raise Damaged("a name lies outside its string table")
    return strings[at:end].decode("latin-1")


def version_needs(table: bytes, strings: bytes) -> Iterator[tuple[int, str, str]]:
    """Each version's index, its library and its name."""
    at, budget = 0, len(table) // 16
    while table:
        try:
            _, count, library, aux, following = struct.unpack_from("<HHIII", table, at)
            for _ in range(count):
                index, name, step = struct.unpack_from("<6xHII", table, at + aux)
                yield index, string_at(strings, library), string_at(strings, name)
                aux += step
        except struct.error:
            raise Damaged("its table of versions is cut short") from None
        if (budget := budget - count - 1) < 0:
            raise Damaged("its table of versions overlaps itself")
        if not following:
            return
        at += following


def library_from(path: str, tables: Tables) -> Library:
    strings = tables.strings
    entries = version_needs(tables.version_needs, strings)
    needs = {index: (file, name) for index, file, name in entries}
    indexes = memoryview(tables.symbol_versions[: len(tables.symbol_versions) & ~1]).cast("H")
    whole = tables.symbols[: len(tables.symbols) // SYMBOL.size * SYMBOL.size]
    imports, exports = {}, []
    budget = 8 * len(strings) + MAX_NAME  # Names may share their ends, but not without bound.
    for number, (at, info, _, section, _, _) in enumerate(SYMBOL.iter_unpack(whole)):
        if info >> 4 == _LOCAL:
            continue
        name = string_at(strings, at)
        if (budget := budget - len(name)) < 0:
            raise Damaged("its symbols' names overlap")
        if section:
            exports.append(name)
        elif info >> 4 == _GLOBAL:  # a weak need may stay unmet
            file, version = needs.get(indexes[number] if number < len(indexes) else 0, ("", ""))
            if not (SYSTEM_VERSION.match(version) or name.startswith(("Py", "_Py"))):
                imports[name] = file
    return Library(
        path=path,
        soname=tables.soname,
        needed=tuple(sorted(tables.needed)),
        versions=tuple(sorted({version for _, version in needs.values()})),
        imports=imports,
        exports="\n".join(exports),
    )


def registers_ops(library: Library) -> bool:
    return any(map(_REGISTERS_OPS.match, library.imports))


def read_library(
    path: str, file: Readable, with_kernels: bool, with_ops: bool, with_isa: bool
) -> Library:
    start, count, names_index = struct.unpack("<Q12xHH", file.read(40, 24))
    rows = struct.iter_unpack("<II16xQQI20x", file.read_far(start, count * 64))
    sections = [Section(*row) for row in rows]
    if any(index >= count for index in (names_index, *(section.link for section in sections))):
        raise Damaged("its table of sections is corrupt")
    by_kind = {section.kind: section for section in sections}
    if _DYNSYM not in by_kind:
        raise Damaged("it has no table of symbols")

    def content(section: Section | None) -> bytes:
        return file.read_far(section.offset, section.size) if section else b""

    names = content(sections[names_index])
    by_name = {string_at(names, section.name): section for section in sections}
    body: dict[str, object] = {}
    if with_kernels and (fatbin := by_name.get(".nv_fatbin")):  # first: the tables follow closely
        body["units"] = read_units(file, fatbin.offset, fatbin.size)
    strings = content(sections[by_kind[_DYNSYM].link])
    dynamic = by_kind.get(_DYNAMIC)
    if dynamic and not with_kernels and min(dynamic.offset, file.size - dynamic.offset) > _DEEP:
        needed, soname = _names_among(strings, path)
    else:
        entries = content(dynamic)[: 2**14]
        tags = list(struct.iter_unpack("<qQ", entries[: len(entries) & ~15]))
        needed = [string_at(strings, at) for tag, at in tags if tag == _DT_NEEDED]
        soname = next((string_at(strings, at) for tag, at in tags if tag == _DT_SONAME), "")
    symbols, versions, needs = (content(by_kind.get(k)) for k in (_DYNSYM, _VERSYM, _VERNEED))
    tables = Tables(symbols, strings, versions, needs, needed, soname)
    library = library_from(path, tables)
    if with_ops and registers_ops(library) and (constants := by_name.get(".rodata")):
        words = set()
        for found in _matches(_WORD, file, constants):
            name = found[1].decode()
            words |= {name} if found[0].endswith(b"\0") else {name, f"{name}("}
        body["words"] = "\n".join(sorted(words))
    if with_isa and ".nv_fatbin" not in by_name and (code := by_name.get(".text")):
        body["avx512_moves"] = sum(1 for _ in _matches(_AVX512_MOVE, file, code, overlap=0))
    return library.model_copy(update=body)


def _names_among(strings: bytes, path: str) -> tuple[list[str], str]:
    """The needs and the soname, where the table that tells them apart lies deep among kernels."""
    names = {name.decode() for name in _LIBRARY_NAME.findall(strings)}
    stem = path.rpartition("/")[2].partition(".so")[0]
    own = {name for name in names if name.partition(".so")[0] == stem}
    return list(names - own), min(own, default="")


def _matches(
    pattern: re.Pattern[bytes], file: Readable, section: Section, overlap: int = 256
) -> Iterator[re.Match[bytes]]:
    step = 2**24
    for at in range(0, section.size, step):
        size = min(step + overlap, section.size - at)
        yield from pattern.finditer(file.read(section.offset + at, size))
