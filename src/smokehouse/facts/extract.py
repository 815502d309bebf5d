"""From a package's bytes to its facts."""

import re
from collections.abc import Sequence
from contextlib import closing
from email.parser import HeaderParser
from typing import Any

from smokehouse.facts import elf
from smokehouse.facts.archive import MAX_PYTHON_BYTES, Member, members_in
from smokehouse.facts.model import BuildInfoPattern, Damaged, Facts, Library, Module, Reading, When
from smokehouse.files import own_table
from smokehouse.portable.paths import module_name

READER = ("facts/*.py", "facts/*.toml", "portable/paths.py")  # the files that shape facts
_READING = own_table("facts/reading.toml")
_PATTERNS = tuple(
    BuildInfoPattern(name, rule["file"], pattern)
    for rule in _READING["build-info"]
    for name, pattern in rule.items()
    if name != "file"
)
_LIBRARY = re.compile(r"\.so(\.\d\w*)*$")
_NEVER_IMPORTED = re.compile(_READING["never-imported"])
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_ENTRY_POINTS = re.compile(r"[^/]+\.dist-info/entry_points\.txt")
_ASSEMBLER = re.compile(r"triton/.+/(ptxas[^/]*)")
_CUDA_RELEASE = re.compile(rb"Cuda compilation tools, release (\d+\.\d+),")
_OTHER_PLATFORM = re.compile(
    r"aarch64|arm|amd64|darwin|macos|i[36]86|x86|ppc|s390|riscv|loong|mips", re.I
)
_OP = re.compile(r"""torch\.ops\.(\w+)\.(\w+)|register_fake\(["'](\w+)::(\w+)""")
_AT_LOAD = re.compile(r"@[\w.]*|\w+ = ")  # what stands before it in a decorator or a constant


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
    patterns = (*_PATTERNS, *reading.patterns)
    files_with_info = re.compile("|".join(f"(?:{each.file})" for each in patterns))
    libraries: list[Library] = []
    modules: dict[str, Module] = {}
    build_info: dict[str, str] = {}
    python: dict[str, bytes] = {}
    plugins: list[str] = []
    for member in members:
        path = installed_path(member.name)
        if _LIBRARY.search(path):
            libraries += filter(None, [_library(package, reading, path, member)])
        elif _ENTRY_POINTS.fullmatch(path):
            plugins += _plugins(member.text(), reading.plugin_groups)
        elif assembler := _ASSEMBLER.fullmatch(path):
            build_info[assembler[1]] = _cuda_release(member)
        else:
            if files_with_info.fullmatch(path):
                build_info |= _build_info(patterns, path, member.text())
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
        build_info=build_info,
        plugins=tuple(plugins),
        python=python,
    )


def with_files(package: str, reading: Reading, facts: Facts, members: Sequence[Member]) -> Facts:
    """With some of its Python files replaced."""
    new = facts_of(package, reading, members, (), facts.verified)
    wanted = (*_PATTERNS, *reading.patterns)
    stale = {each.name for each in wanted for path in new.files if re.fullmatch(each.file, path)}
    build_info = {name: value for name, value in facts.build_info.items() if name not in stale}
    return facts.model_copy(
        update={
            "files": facts.files | new.files,
            "modules": facts.modules | new.modules,
            "python": facts.python | new.python,
            "build_info": build_info | new.build_info,
        }
    )


def _plugins(text: str, groups: tuple[str, ...]) -> list[str]:
    found = []
    for group, entries in re.findall(r"(?m)^\[(.+?)\]((?:.*\n(?!\[))*.*)", text):
        if group.startswith(groups):
            found += re.findall(r"(?m)^[^#=\n]+= *([\w.:]+)", entries)
    return found


def _is_python(path: str) -> bool:
    return path.endswith(".py") and not _NEVER_IMPORTED.search(path)


def _module(reading: Reading, text: str) -> Module:
    found = re.search(reading.label, text) if reading.label else None
    return Module(label=found[1] if found else "", ops=ops_in(text))


def _build_info(wanted: tuple[BuildInfoPattern, ...], path: str, text: str) -> dict[str, str]:
    build_info = {}
    for name, file, pattern in wanted:
        if re.fullmatch(file, path) and (found := re.search(pattern, text)):
            build_info[name] = found[1]
    return build_info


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


def ops_in(text: str) -> dict[str, When]:
    if "torch.ops." not in text and "register_fake" not in text:
        return {}
    pieces = text.replace("\r\n", "\n").split('"""')
    if len(pieces) % 2:
        text = '""'.join(pieces[::2])  # without its docstrings
    ops: dict[str, When] = {}
    for found in _OP.finditer(text):
        before = text[max(0, found.start() - 500) : found.start()].rpartition("\n")[2]
        name = "::".join(filter(None, found.groups()))
        if _AT_LOAD.fullmatch(before):
            ops[name] = "load"
        elif "#" not in before:
            ops.setdefault(name, "later")
    return ops
