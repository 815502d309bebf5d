"""A file that only instantiates templates is compiled when one of its functions is first called.

Until then its object is empty, and the library has a stub for each function that it misses.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from . import commands, kernels
from .commands import folder_of, value_of, without

_INSTANTIATES = re.compile(r"(?m)^\s*(template\s+[^<\s]|INSTANTIATE\w*\()")
_DOES_MORE = re.compile(r"\)\s*(const\s*)?\{|TVM_FFI|TORCH_LIBRARY|PYBIND")
_MACROS = Path(__file__).with_name("assembly.h")  # `install` puts it there


def _source_of(command: list[str]) -> Path:
    return Path(next(word for word in reversed(command) if word.endswith(".cu")))


def _assemble(text: str, output: str | Path) -> None:
    command = ["gcc", "-c", "-xassembler-with-cpp", f"-include{_MACROS}", "-o", str(output), "-"]
    subprocess.run(command, input=text.encode(), check=True)


def put_off(command: list[str]) -> bool:
    """False if the file may define anything that the library is asked for by name."""
    source = _source_of(command).read_text("latin-1")
    if not _INSTANTIATES.search(source) or _DOES_MORE.search(source):
        return False
    _assemble("", value_of(command, "-o"))
    commands.save_command(folder_of(value_of(command, "-o")) / "put-off", command)
    return True


def _symbols(file: Path, *options: str) -> list[list[str]]:
    """The kind and the name of each."""
    listing = subprocess.check_output(["nm", "--no-sort", *options, file], errors="replace")
    return [line[17:].split(" ", 1) for line in listing.splitlines()]


def _missing_in(library: Path) -> dict[str, str]:
    """Of C++, each with its plain name. What the system's libraries have bears a version."""
    pairs = zip(_symbols(library, "-Du"), _symbols(library, "-DuC"))
    found = ((name, plain) for (kind, name), (_, plain) in pairs if kind == "U")
    return {name: plain for name, plain in found if name.startswith("_Z") and "@" not in name}


def _string(text: str) -> str:
    return ".byte " + ",".join(map(str, [*os.fsencode(text), 0]))


def _stubs(names: list[str], module: Path) -> str:
    """lazy.c knows the layout of a stub's record. No library with these loads without the card."""
    lines = [".data", "call:", _string(commands.call_of("function", module))]
    lines += ["module:", _string(module.name.partition(".")[0]), ".text"]
    lines += ["function note", "with_text module, vg_note_lazy_module"]
    lines += ['.section .init_array,"aw"', ".balign 8", ".quad note"]
    for name in names:
        lines += [".data", f'1: .asciz "{name}"', ".balign 8", "2: .quad 0, 1b, call", ".text"]
        lines += [f".globl {name}", f".hidden {name}", f"function {name}"]
        lines += ["with_record 2b, vg_call_lazily"]
    return "\n".join([*lines, ""])


def _link_with_stubs(command: list[str], names: list[str], module: Path) -> int:
    stubs = Path(f"{value_of(command, '-o')}.stubs.o")
    _assemble(_stubs(names, module), stubs)
    return subprocess.call([*command, str(stubs)])


def _is_current(unit: Path) -> bool:
    """ninja cannot know which headers a file reads that it never saw compiled."""
    if not ((unit / "unit.o").exists() and (unit / "reads").exists()):
        return False
    words = re.findall(r"(?:\\ |[^\s\\])+", (unit / "reads").read_text().partition(": ")[2])
    files = [Path(word.replace("\\ ", " ")) for word in words]
    made = (unit / "unit.o").stat().st_mtime
    return all(file.exists() and file.stat().st_mtime <= made for file in files)


def _compile_now(unit: Path) -> int:
    with commands.resumed(unit / "put-off") as saved:
        if _is_current(unit):
            return 0
        for stale in unit.glob("*.so"):
            stale.unlink()
        shutil.rmtree(folder_of(unit / "unit.o"), ignore_errors=True)
        (unit / "reads").unlink(missing_ok=True)
        command = without(saved["command"], "-o", *commands.DEPENDENCY_OPTIONS)
        command += ["-MD", "-MF", str(unit / "reading"), "-o", str(unit / "unit.o")]
        if not kernels.compile_empty(command):
            return commands.blame(command)
        (unit / "reading").replace(unit / "reads")
    return 0


def as_linker(command: list[str]) -> int:
    """The compiler's driver starts the real one through this."""
    if status := subprocess.call(command):
        return status
    library = Path(value_of(command, "-o")).absolute()
    units = [each for each in map(folder_of, command) if os.path.exists(each / "put-off")]  # noqa: PTH110
    missing = _missing_in(library) if units else {}
    if not all(plain.endswith((")", ") const")) for plain in missing.values()):
        # Data can have no stub.
        if any(map(_compile_now, units)):
            return 1
        command, units, missing = [*command, *(str(each / "unit.o") for each in units)], [], {}
    libraries = [word for word in command if word.startswith(("-L", "-l"))]
    facts = {"library": str(library), "units": list(map(str, units))}
    commands.save_command(folder_of(library) / "linked", libraries, **facts)
    return _link_with_stubs(command, list(missing), folder_of(library))


def _likeness(unit: Path, plain: str) -> tuple[int, int]:
    """It only chooses which file is tried first. A file's name has the number of its mask."""
    with commands.resumed(unit / "put-off") as saved:
        source = _source_of(saved["command"])
        text = source.read_text("latin-1")
    masks = re.findall(r"MaskMode\)(\d)", plain)
    text += "".join(f" mask{number}" for number in re.findall(r"mask_(\d)", source.name))
    wanted = {*re.findall(r"[A-Za-z_]\w*|\d+", plain), *(f"mask{number}" for number in masks)}
    numbers = re.findall(r"\b\d+", plain)
    in_text = " ".join(["", *re.findall(r"\b\d+", text), ""])
    runs = (" ".join(["", *numbers[at : at + 3], ""]) for at in range(len(numbers)))
    return len(wanted & set(re.findall(r"\w+", text))), sum(run in in_text for run in runs)


def _library_of(unit: Path, linked: Any, module: Path) -> Path | None:
    library = unit / Path(linked["library"]).name
    if not library.exists():
        unfinished = unit / "unfinished"
        command = ["g++", "-shared", str(unit / "unit.o"), "-o", str(unfinished)]
        command += ["-Wl,--no-as-needed", linked["library"], *linked["command"]]
        if subprocess.call(command):
            return None
        functions = [name for name, plain in _missing_in(unfinished).items() if plain[-1] == ")"]
        if _link_with_stubs(command, functions, module):
            return None
        unfinished.replace(library)
    return library


def compile_function(arguments: list[str]) -> int:
    """Prints a library and the function's name, or else the compiler's errors."""
    module, name = Path(arguments[0]), arguments[1]
    plain = subprocess.check_output(["c++filt", "--no-recurse-limit", name], errors="replace")
    with commands.resumed(module / "linked") as linked:
        library: Path | None = Path(linked["library"])
        own = any(
            each == name for _, each in _symbols(Path(linked["library"]), "-D", "--defined-only")
        )
        units = [] if own else list(map(Path, linked["units"]))
        units.sort(key=lambda unit: ((unit / "reads").exists(), _likeness(unit, plain)))
        for unit in reversed(units):
            if status := _compile_now(unit):
                return status
            if any(each == name for _, each in _symbols(unit / "unit.o", "--defined-only")):
                library = _library_of(unit, linked, module)
                break
    if not library:
        return 1
    print(library, name, sep="\n")
    return 0
