"""A file is compiled with empty kernels. Its code names the command that compiles one in full."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path

from . import bodies, commands
from .commands import value_of, without

_MARK = "smokehouse-lazy:"  # before that command; see lazy.c
_MOST_SINGLE_KERNELS = 6  # After that many, the rest of a file costs less in one go.


def as_host_compiler(arguments: list[str]) -> int:
    """nvcc preprocesses with it, and compiles the host's half, whose speed does not matter."""
    compiler, wanted, ending = json.loads(os.environ["SMOKEHOUSE_LAZY"])
    status = subprocess.call([compiler, *arguments, *(["-O0"] if "-c" in arguments else [])])
    if not status and "-E" in arguments and arguments[-1].endswith(".ii"):
        output = Path(arguments[-1])
        parts = bodies.with_conditions(output.read_text(encoding="latin-1"), wanted)
        output.write_text("".join([*parts, ending]), encoding="latin-1")
    return status


def _compile(command: list[str], wanted: str, ending: str = "") -> dict[str, int] | None:
    """The number of each kernel, by its name. There are none if it fails."""
    compiler = value_of(command, "-ccbin") if "-ccbin" in command else "gcc"
    environment = {**os.environ, "SMOKEHOUSE_LAZY": json.dumps([compiler, wanted, ending])}
    with tempfile.TemporaryDirectory() as kept:
        ours = ["-ccbin", str(commands.PROGRAMS / "gcc"), "--keep", "--keep-dir", kept]
        command = [*without(command, "-ccbin"), *ours]
        if subprocess.run(command, env=environment, capture_output=True).returncode:
            return None
        return bodies.numbers_in("".join(p.read_text("latin-1") for p in Path(kept).glob("*.ptx")))


def compile_empty(command: list[str]) -> bool:
    """False if the file has errors, or something that our edit breaks."""
    folder = commands.folder_of(value_of(command, "-o"))
    values = ",".join(map(str, os.fsencode(_MARK + commands.call_of("kernel", folder))))
    mark = "static __attribute__((device)) __attribute__((used)) unsigned char smokehouse_lazy[]"
    if (numbers := _compile(command, "false", f"\n{mark} = {{{values},0}};\n")) is None:
        return False
    plain = without(command, "-o", *commands.DEPENDENCY_OPTIONS)
    plain = [word for word in plain if word not in ("-c", "--generate-dependencies-with-compile")]
    commands.save_command(folder / "empty", [*plain, "--fatbin"], numbers=numbers)
    return True


def _with_body(command: list[str], folder: Path, number: int | None) -> Path | None:
    """The file that lists the kernels of such code. The code lies beside it."""
    single, whole = folder / f"{number}.names", folder / "all.names"
    if kept := next(filter(Path.exists, (whole, single)), None):
        return kept
    is_single = number is not None and len(list(folder.glob("*.names"))) < _MOST_SINGLE_KERNELS
    names, wanted = (single, f"smokehouse_number == {number}") if is_single else (whole, "true")
    if (numbers := _compile([*command, "-o", str(names.with_suffix(".fatbin"))], wanted)) is None:
        return None
    commands.save(names, numbers)
    return names


def compile_kernel(arguments: list[str]) -> int:
    """Prints a file of code and the kernel's name in it, or else the compiler's errors."""
    folder, name = Path(arguments[0]), arguments[1]
    with commands.resumed(folder / "empty") as empty:
        number = empty["numbers"].get(name)
        if not (names := _with_body(empty["command"], folder, number)):
            return commands.blame([*empty["command"], "-o", str(folder / "plain.fatbin")])
    numbers = json.loads(names.read_bytes())
    if number is not None and name not in numbers:  # A private one is named anew each time.
        rank = [each for each, n in empty["numbers"].items() if n == number].index(name)
        name = [each for each, n in numbers.items() if n == number][rank]
    print(names.with_suffix(".fatbin"), name, sep="\n")
    return 0
