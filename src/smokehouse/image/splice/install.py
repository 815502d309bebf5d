"""What installing a wheel puts where. It equals uv's install, so that both builders agree."""

import configparser
import csv
import io
import posixpath
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple
from zipfile import ZIP_STORED, ZipInfo

from isal import isal_zlib
from packaging.utils import canonicalize_name

from smokehouse.facts.archive import MAX_READ_BYTES, data_offset, entries_of
from smokehouse.facts.deflate_tail import INFLATE_ERROR
from smokehouse.facts.model import Damaged
from smokehouse.image.contents import PREFIX
from smokehouse.oci.layer import Piece, stored
from smokehouse.portable.edits import record_digest
from smokehouse.wheels.wheel import Wheel

MAX_PATH_BYTES, MAX_NAME_BYTES = 3000, 255
_READ, _INFLATE = 2**18, 2**20
_ENCRYPTED = 1
# `.wh.` starts a whiteout, with which a layer would delete files of the layers below.
_UNSAFE = re.compile(r"(^|/)(\.\.?(/|$)|/|\.wh\.)|^/|^$|[\\\x00-\x1f\x7f]")
_INSTALLER = b"smokehouse\n"
_SHEBANG = f"#!{PREFIX}/bin/python\n"
_ENTRY_POINT = re.compile(r"([\w.-]+)\s*:\s*([\w.-]+)\s*(?:\[.*\])?")
_LAUNCHER = """\
# -*- coding: utf-8 -*-
import sys
from {module} import {name}
if __name__ == "__main__":
    if sys.argv[0].endswith("-script.pyw"):
        sys.argv[0] = sys.argv[0][:-11]
    elif sys.argv[0].endswith(".exe"):
        sys.argv[0] = sys.argv[0][:-4]
    sys.exit({function}())
"""


def check_path(path: str) -> None:
    if _UNSAFE.search(path):
        raise Damaged(f"the path {path[:200]!r} leaves its folder, or cannot be in a layer")
    data = path.encode()
    if len(data) > MAX_PATH_BYTES or max(map(len, data.split(b"/"))) > MAX_NAME_BYTES:
        raise Damaged(f"the path {path[:200]!r} is too long for a file system")


def checked_members(wheel: IO[bytes], size: int) -> dict[str, ZipInfo]:
    """Files and folders, by name."""
    members: dict[str, ZipInfo] = {}
    for member in entries_of(wheel, size):
        name = member.orig_filename  # `filename` is cut at a NUL
        check_path(name)
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise Damaged(f"{name} is a link or a device")
        if member.flag_bits & _ENCRYPTED:
            raise Damaged(f"{name} is encrypted")
        if members.setdefault(name, member) is not member:
            raise Damaged(f"{name} is in it twice")
    return members


def pieces_of(wheel: IO[bytes], member: ZipInfo) -> Iterator[Piece]:
    chunks = _chunks(wheel, member)
    size = crc = 0
    for piece in (
        stored(chunks) if member.compress_type == ZIP_STORED else _inflating(chunks, member)
    ):
        size, crc = size + len(piece.plain), isal_zlib.crc32(piece.plain, crc)
        if size > member.file_size:
            break
        yield piece
    if (size, crc) != (member.file_size, member.CRC):
        raise Damaged(f"{member.filename} has a wrong size or CRC")


def small_pieces(wheel: IO[bytes], member: ZipInfo) -> list[Piece]:
    if max(member.file_size, member.compress_size) > MAX_READ_BYTES:
        raise Damaged(f"{member.filename} is over {MAX_READ_BYTES >> 20} MiB")
    return list(pieces_of(wheel, member))


def content_of(wheel: IO[bytes], member: ZipInfo) -> bytes:
    return b"".join(piece.plain for piece in small_pieces(wheel, member))


def _chunks(wheel: IO[bytes], member: ZipInfo) -> Iterator[bytes]:
    wheel.seek(data_offset(wheel, member))
    left = member.compress_size
    while left and (chunk := wheel.read(min(left, _READ))):
        left -= len(chunk)
        yield chunk


def _inflating(chunks: Iterator[bytes], member: ZipInfo) -> Iterator[Piece]:
    """The stream must end exactly where the member does, or the gzip around it would be corrupt."""
    inflater = isal_zlib.decompressobj(-15)
    try:
        for chunk in chunks:
            if inflater.eof:
                break
            plain = inflater.decompress(chunk, _INFLATE)
            yield Piece(chunk, plain)
            while not inflater.eof and (inflater.unconsumed_tail or len(plain) == _INFLATE):
                plain = inflater.decompress(inflater.unconsumed_tail, _INFLATE)
                yield Piece(b"", plain)
        else:
            if inflater.eof and not inflater.unused_data:
                return
    except INFLATE_ERROR as error:
        raise Damaged(f"{member.filename} does not inflate ({error})") from None
    raise Damaged(f"{member.filename} has a wrong compressed size")


class File(NamedTuple):
    mode: int
    content: ZipInfo | bytes
    digest: str  # as RECORD spells it


@dataclass
class Install:
    """Paths start from the image's root."""

    packages: str
    record: str
    files: dict[str, File] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)

    def is_module(self, path: str) -> bool:
        return path.endswith(".py") and path.startswith(f"{self.packages}/")

    def modules(self) -> list[str]:
        return sorted(filter(self.is_module, self.files))


def _made(mode: int, data: bytes) -> File:
    return File(mode, data, record_digest(data))


def plan_install(stream: IO[bytes], wheel: Wheel, python: str) -> Install:
    members = checked_members(stream, wheel.size)
    info = _info_folder(members, wheel)
    root = PREFIX.lstrip("/")
    packages = f"{root}/lib/python{python}/site-packages"
    install = Install(packages, f"{packages}/{info}/RECORD")
    schemes = {
        "purelib": install.packages,
        "platlib": install.packages,
        "scripts": f"{root}/bin",
        "headers": f"{root}/include/site/python{python}/{wheel.name}",
        "data": root,
    }

    def text(name: str) -> str:
        member = members.get(f"{info}/{name}")
        return content_of(stream, member).decode("utf-8-sig", "replace") if member else ""

    digests, launchers = _digests(text("RECORD")), _launchers(text("entry_points.txt"), python)
    data = info.removesuffix("dist-info") + "data/"
    for name, member in members.items():
        scheme, inner = "purelib", name
        if name.startswith(data):
            scheme, _, inner = name.removeprefix(data).partition("/")
        if not inner and member.is_dir():
            continue
        if scheme not in schemes or not inner:
            raise Damaged(f"{name} is in no folder that a wheel can install to")
        # In a virtual environment lib64 is a link, which a folder in a layer would replace.
        path = re.sub(f"^{root}/lib64/", f"{root}/lib/", f"{schemes[scheme]}/{inner}")
        if member.is_dir():
            install.folders.add(path.rstrip("/"))
        elif path in install.files:
            raise Damaged(f"two members install to /{path}")
        elif scheme != "scripts":
            mode = 0o755 if member.external_attr >> 16 & 0o111 else 0o644
            install.files[path] = File(mode, member, digests.get(name, ""))
        elif re.sub(r"(\.exe|-script\.py|\.pya)$", "", inner) not in launchers:
            install.files[path] = _script(stream, member, digests.get(name, ""))
    install.files |= {f"{root}/bin/{name}": launcher for name, launcher in launchers.items()}
    for path in install.files.keys() & {f"{root}/bin/python{v}" for v in ("", "3", python)}:
        raise Damaged(f"it would replace /{path}")
    install.files[f"{install.packages}/{info}/INSTALLER"] = _made(0o644, _INSTALLER)
    _add_record(install, install.record)
    return install


def _info_folder(members: dict[str, ZipInfo], wheel: Wheel) -> str:
    found = [n.partition("/")[0] for n in members if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)]
    if len(found) != 1 or not canonicalize_name(found[0]).startswith(f"{wheel.name}-"):
        raise Damaged(f"it must have one .dist-info folder, and that of {wheel.name}")
    for name in ("RECORD", "WHEEL"):
        if f"{found[0]}/{name}" not in members:
            raise Damaged(f"it has no {name}")
    return found[0]


def _digests(record: str) -> dict[str, str]:
    try:
        return {row[0]: row[1] for row in csv.reader(io.StringIO(record)) if len(row) > 1}
    except csv.Error as error:
        raise Damaged(f"its RECORD is not CSV ({error})") from None


def _launchers(entry_points: str, python: str) -> dict[str, File]:
    parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        parser.read_string("\n".join(line.strip() for line in entry_points.splitlines()))
    except configparser.Error:
        raise Damaged("its entry_points.txt cannot be read") from None
    launchers = {}
    for group in filter(parser.has_section, ("console_scripts", "gui_scripts")):
        for name, target in parser.items(group):
            check_path(name)
            if "/" in name or not (found := _ENTRY_POINT.fullmatch(target)):
                raise Damaged(f"its script {name} is not `name = module:function`")
            module, function = found.groups()
            text = _LAUNCHER.format(module=module, name=function.split(".")[0], function=function)
            launchers[name] = _made(0o755, (_SHEBANG + text).encode())
    # pip's wheel names the Python that it was built with.
    launchers = {name: f for name, f in launchers.items() if not re.fullmatch(r"pip3\.\d+", name)}
    return launchers | ({f"pip{python}": launchers["pip3"]} if "pip3" in launchers else {})


def _script(stream: IO[bytes], member: ZipInfo, digest: str) -> File:
    start = next((piece.plain for piece in pieces_of(stream, member) if piece.plain), b"")
    if not start.startswith(b"#!python"):
        return File(0o755, member, digest)
    return _made(0o755, _SHEBANG.encode() + content_of(stream, member).partition(b"\n")[2])


def _add_record(install: Install, path: str) -> None:
    def relative(file: str) -> str:
        inside = file.removeprefix(f"{install.packages}/")
        return inside if inside != file else posixpath.relpath(f"/{file}", f"/{install.packages}")

    rows = [
        (relative(file), digest, str(len(data) if isinstance(data, bytes) else data.file_size))
        for file, (_, data, digest) in install.files.items()
        if file != path
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(sorted([*rows, (relative(path), "", "")]))
    install.files[path] = _made(install.files[path].mode, text.getvalue().encode())
