"""From a package's bytes to its facts."""

import re
import tomllib
from collections.abc import Sequence
from contextlib import closing
from email.parser import HeaderParser
from importlib.resources import files
from typing import Any

from smokehouse.facts import elf
from smokehouse.facts.archive import MAX_PYTHON_BYTES
from smokehouse.facts.members import Member, members_in
from smokehouse.facts.model import Damaged, Facts, Library, Module, Reading, Stamp
from smokehouse.facts.op_calls import ops_in
from smokehouse.probes.installed import module_name

READER = ("facts/*.py", "facts/*.toml", "probes/installed.py")  # the files that shape facts
_READING = tomllib.loads((files("smokehouse.facts") / "reading.toml").read_text(encoding="utf-8"))
_STAMPS = tuple(
    Stamp(name, rule["file"], pattern)
    for rule in _READING["stamps"]
    for name, pattern in rule.items()
    if name != "file"
)
_LIBRARY = re.compile(r"\.so(\.\d\w*)*$")
_NEVER_IMPORTED = re.compile(_READING["never-imported"])
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_ASSEMBLER = re.compile(r"triton/.+/(ptxas[^/]*)")
_CUDA_RELEASE = re.compile(rb"Cuda compilation tools, release (\d+\.\d+),")
_OTHER_PLATFORM = re.compile(
    r"aarch64|arm|amd64|darwin|macos|i[36]86|x86|ppc|s390|riscv|loong|mips", re.I
)


def installed_path(member: str) -> str:
    return re.sub(r"^[^/]+\.data/(?:pure|plat)lib/", "", member)


def extract(package: str, reading: Reading, wheel: Any, size: int, verified: bool) -> Facts:
    members = members_in(wheel, size)
    return facts_of(package, reading, members, requires_of(members), verified)


def requires_of(members: Sequence[Member]) -> list[str]:
    metadata = next((each for each in members if _METADATA.fullmatch(each.name)), None)
    if not metadata:
        raise Damaged("it has no METADATA")
    return HeaderParser().parsestr(metadata.text()).get_all("Requires-Dist", [])


def facts_of(
    package: str,
    reading: Reading,
    members: Sequence[Member],
    requires: Sequence[str],
    verified: bool,
) -> Facts:
    wanted_stamps = (*_STAMPS, *reading.stamps)
    stamped = re.compile("|".join(f"(?:{stamp.file})" for stamp in wanted_stamps))
    libraries: list[Library] = []
    modules: dict[str, Module] = {}
    stamps: dict[str, str] = {}
    python: dict[str, bytes] = {}
    for member in members:
        path = installed_path(member.name)
        if _LIBRARY.search(path):
            libraries += filter(None, [_library(package, reading, path, member)])
        elif assembler := _ASSEMBLER.fullmatch(path):
            stamps[assembler[1]] = _cuda_release(member)
        else:
            if stamped.fullmatch(path):
                stamps |= _stamps(wanted_stamps, path, member.text())
            if _is_python(path) and member.size <= MAX_PYTHON_BYTES:
                python[path] = member.deflated()
            if reading.op_calls and path.endswith(".py"):
                modules[module_name(path)] = _module(reading, member.text())
    installed = (member for member in members if ".dist-info/" not in member.name)
    return Facts(
        verified=verified,
        requires=tuple(map(str, requires)),
        files={installed_path(member.name): member.checksum for member in installed},
        libraries=_without_other_platforms(libraries),
        modules=modules,
        stamps=stamps,
        python=python,
    )


def with_files(package: str, reading: Reading, facts: Facts, members: Sequence[Member]) -> Facts:
    """With some of its Python files replaced."""
    new = facts_of(package, reading, members, (), facts.verified)
    wanted = (*_STAMPS, *reading.stamps)
    stale = {each.name for each in wanted for path in new.files if re.fullmatch(each.file, path)}
    stamps = {name: value for name, value in facts.stamps.items() if name not in stale}
    return facts.model_copy(
        update={
            "files": facts.files | new.files,
            "modules": facts.modules | new.modules,
            "python": facts.python | new.python,
            "stamps": stamps | new.stamps,
        }
    )


def _is_python(path: str) -> bool:
    return path.endswith(".py") and not _NEVER_IMPORTED.search(path)


def _module(reading: Reading, text: str) -> Module:
    found = re.search(reading.label, text) if reading.label else None
    return Module(label=found[1] if found else "", ops=ops_in(text))


def _stamps(wanted: tuple[Stamp, ...], path: str, text: str) -> dict[str, str]:
    stamps = {}
    for name, file, pattern in wanted:
        if re.fullmatch(file, path) and (found := re.search(pattern, text)):
            stamps[name] = found[1]
    return stamps


def _cuda_release(program: Member) -> str:
    """Searched piece by piece: the program is tens of megabytes."""
    window = b""
    for piece in program.pieces():
        window = window[-64:] + piece
        if found := _CUDA_RELEASE.search(window):
            return found[1].decode()
    return ""


def _library(package: str, reading: Reading, path: str, member: Member) -> Library | None:
    with closing(member.open()) as file:
        try:
            if defect := elf.defect_of(file, reading.processor):
                return Library(path=path, defect=defect)
            if not elf.is_shared_library(file):
                return None
            return elf.read_library(
                path,
                file,
                with_kernels=not package.startswith(_READING["vendor"]),
                with_ops=package != "torch",
                with_isa=module_name(path) in reading.isa_of,
            )
        except Damaged as damage:
            raise Damaged(str(damage) if path in str(damage) else f"{path}: {damage}") from None


def _without_other_platforms(libraries: list[Library]) -> tuple[Library, ...]:
    """Ray's debugger ships a library for each platform, under names that say which."""
    if all(library.defect for library in libraries):
        return tuple(libraries)
    return tuple(
        library
        for library in libraries
        if not (library.defect.startswith(elf.FOREIGN) and _OTHER_PLATFORM.search(library.path))
    )
