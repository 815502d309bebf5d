"""Compile a virtual card where it will run, for the libraries that are installed there.

Each of our libraries exports just what NVIDIA's does, so a symbol that the real one lacks is still
missing. What c/ does not define is generated: it logs its name and fails, unless it is harmless.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..portable import elf
from .description import Card, driver_functions, header_for, rows_of

SOURCE = Path(__file__).with_name("c")
CORE, EXECUTOR = "libvirtualgpu.so", "libexecutor.so"
_TORCH_REPORTS_BLOCKS = (
    "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"  # see card/weightless.c
)
_CUTE = "libcute_dsl_runtime.so"
_VERSIONED = ("libcudart", "libcublas", "libcudnn")  # Their symbols' version is their own name.
_PER_THREAD = ("_ptsz", "_ptds")  # the same call, for a program with a default stream per thread
_ASSEMBLY = '#include "assembly.h"'
_STUB_LIBRARY = 34  # CUDA's error


_FOR_SPEED = (
    *("-O2", "-ftree-vectorize", "-fpeel-loops", "-march=native", "-fvisibility=hidden", "-fwrapv"),
    # Floats round as the PTX says, and nothing reads their flags.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
)


class CannotBuild(Exception):
    pass


class Kind(NamedTuple):
    sources: Sequence[str]
    not_supported: int  # its own number for that error


_DRIVER, _NVML = Kind((), 801), Kind(("nvml.c",), 3)
_OF_THE_STACK = {
    "libcudart": Kind(("runtime.c", "properties.c"), 801),
    "libcublasLt": Kind(("cublas.c",), 15),
    "libcublas": Kind(("cublas.c",), 15),
    "libcudnn": Kind(("cudnn.c",), 3000),
    "libnccl": Kind(("nccl.c",), 5),
}


def libraries_to_replace(packages: Path) -> dict[str, Path]:
    """By name. cuBLASLt comes before cuBLAS, which needs it."""
    found = sorted(packages.rglob("lib*.so.*"))
    replaced: dict[str, Path] = {}
    for stem in _OF_THE_STACK:
        for path in found:
            if re.fullmatch(rf"{stem}\.so\.\d+(\.0)?", path.name):
                replaced.setdefault(path.name, path)
    return replaced


def _version_of(path: Path) -> int:
    """The real library is asked, with calls that need no driver."""
    number = ctypes.c_int()
    try:
        library = ctypes.CDLL(str(path))
        if path.name.startswith("libcublas"):
            return int(library.cublasLtGetVersion())
        if path.name.startswith("libcudnn"):
            return int(library.cudnnGetVersion())
        ask = "ncclGetVersion" if path.name.startswith("libnccl") else "cudaRuntimeGetVersion"
        library[ask](ctypes.byref(number))
    except (OSError, AttributeError) as error:
        raise CannotBuild(f"{path.name} does not tell its version: {error}") from None
    return number.value or 1000 * int(path.name.split(".")[2])  # CUDA 11 does need one.


def _fallbacks(names: Collection[str], in_core: Collection[str], error: int) -> Iterator[str]:
    """Assembly, in which each symbol is weak, so that a definition in C takes its place."""
    harmless = {name for row in rows_of("harmless.txt") for name in row}
    yield _ASSEMBLY
    for name in sorted(names):
        yield f".weak {name}\nfunction {name}"
        if name.endswith(_PER_THREAD) and name[:-5] in names:
            yield f"jump {name[:-5]}"
        elif f"vg_{name}" in in_core:
            yield f"jump vg_{name}"
        elif name in harmless:
            yield "answer 0"
        else:
            yield f"unimplemented {name}, {error}"


class _Builder:
    def __init__(self, folder: Path, flags: Sequence[str]) -> None:
        self.folder, self.flags = folder, flags

    def link(self, output: Path, arguments: Iterable[object]) -> None:
        output.parent.mkdir(exist_ok=True)
        command = ["gcc", "-std=gnu11", "-O1", "-shared", "-fPIC", "-pthread", "-fsigned-char"]
        command += self.flags
        command += [f"-I{SOURCE}", f"-I{self.folder}", f"-Wl,-soname,{output.name}"]
        command += ["-o", str(output), *map(str, arguments)]
        try:
            environment = os.environ | {"TMPDIR": str(self.folder)}  # The root may be read-only.
            done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        except OSError as error:
            raise CannotBuild(f"gcc is required: {error.strerror}") from None
        if done.returncode:
            raise CannotBuild(f"gcc fails: {done.stderr[-1500:].strip()}")

    def as_one_unit(self, output: Path, parts: str, arguments: Sequence[object]) -> None:
        """So it compiles in half the time."""
        lines = (
            f'#include "{parts}/{path.name}"\n' for path in sorted(SOURCE.glob(f"{parts}/*.c"))
        )
        (self.folder / f"{parts}.c").write_text("".join(lines), encoding="utf-8")
        self.link(output, [self.folder / f"{parts}.c", *arguments])

    def library(
        self, output: Path, kind: Kind, names: Collection[str], extra: Sequence[object] = ()
    ) -> None:
        core = self.folder / CORE
        assembly, exports = (self.folder / f"{output.name}.{end}" for end in ("S", "exports"))
        lines = _fallbacks(names, elf.symbols(core, defined=True), kind.not_supported)
        assembly.write_text("\n".join([*lines, ""]), encoding="utf-8")
        version = output.name if output.name.startswith(_VERSIONED) else ""
        listing = "".join(f"{name}; " for name in sorted(names))
        exports.write_text(f"{version} {{ global: {listing}local: *; }};", encoding="utf-8")
        sources = [SOURCE / "libraries" / name for name in kind.sources]
        linking = [
            f"-Wl,--version-script={exports}",
            "-Wl,-Bsymbolic",
            "-Wl,--no-as-needed",
            core,
            "-lm",
        ]
        self.link(output, [*sources, assembly, *linking, *extra])

    def driver(self, folder: Path, cuda: int) -> None:
        self.library(folder / "libcuda.so.1", _DRIVER, _driver_names(cuda))
        (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _driver_names(cuda: int) -> list[str]:
    return sorted(name + end for name in driver_functions(cuda) for end in ("", *_PER_THREAD))


def build_driver_without_card(folder: Path) -> None:
    """For the rungs that launch nothing. Libraries link to it, and every call answers an error."""
    folder.mkdir(exist_ok=True)
    labels = (f".globl {name}\nfunction {name}" for name in _driver_names(2**31))
    source = [_ASSEMBLY, *labels, f"answer {_STUB_LIBRARY}\n"]
    (folder / "driver.S").write_text("\n".join(source), encoding="utf-8")
    _Builder(folder, ()).link(folder / "libcuda.so.1", [folder / "driver.S"])
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _check_torch(packages: Path) -> None:
    allocator = packages / "torch/lib/libc10_cuda.so"
    if allocator.is_file() and _TORCH_REPORTS_BLOCKS not in elf.symbols(allocator, defined=False):
        raise CannotBuild("it cannot see this torch's allocations, and so cannot clear them")


def build_card(
    card: Card,
    packages: Path,
    folder: Path,
    flags: Sequence[str] = (),
    executor: Path | None = None,
) -> None:
    """`executor` is where to keep that library, which takes longest and suits every card."""
    _check_torch(packages)
    folder.mkdir(parents=True)
    (folder / "description.h").write_text(header_for(card), encoding="utf-8")
    builder = _Builder(folder, flags)
    with ThreadPoolExecutor() as pool:
        needs_executor = (packages / "triton").is_dir()
        placing = pool.submit(_place_executor, folder, flags, executor) if needs_executor else None
        builder.as_one_unit(folder / CORE, "card", ["-Wl,-Bsymbolic", "-ldl"])
        _build_libraries(card, packages, builder)
        if placing:
            placing.result()
    (folder / "python").mkdir()
    shutil.copy(SOURCE.with_name("compute") / "sitecustomize.py", folder / "python")


def build_executor(folder: Path, flags: Sequence[str] = ()) -> None:
    """It is for this very processor."""
    _Builder(folder, (*_FOR_SPEED, *flags)).as_one_unit(folder / EXECUTOR, "ptx", ["-lm"])


def _place_executor(folder: Path, flags: Sequence[str], kept: Path | None) -> None:
    if kept and kept.exists():
        shutil.copy(kept, folder / EXECUTOR)
        return
    build_executor(folder, flags)
    if kept:
        Path(shutil.copy(folder / EXECUTOR, f"{kept}.{uuid.uuid4()}")).replace(kept)


def compiler_macros(scratch: Path) -> bytes:
    """They name the compiler's version, and all that it may use of this processor."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        macros = Path(folder, "macros")
        _Builder(Path(folder), (*_FOR_SPEED, "-E", "-dM", "-xc")).link(macros, [os.devnull])
        return macros.read_bytes()


def _runtime_of_cute(packages: Path, runtime: Path) -> Path | None:
    """Later wheels have one for each CUDA."""
    found = sorted(packages.glob(f"nvidia_cutlass_dsl/**/lib/{_CUTE}"))
    fitting = [path for path in found if f"cu{runtime.name.split('.')[2]}" in path.parts]
    return next(iter(fitting or found), None)


def _before_cute(real: Path, runtime: Path, builder: _Builder) -> Path:
    """The CuTe DSL's library has a CUDA runtime inside, and exports `_cudaMalloc` and so on.

    Ours sends those to the card, and depends on the real one for everything else.
    """
    folder, driver = builder.folder / "cute", builder.folder / "driver/libcuda.so.1"
    answered = elf.symbols(runtime, defined=True) | elf.symbols(driver, defined=True)
    lines = [_ASSEMBLY]
    for name in sorted(elf.symbols(real, defined=True)):
        call = name[1:].replace("LaunchKernelEx", "LaunchKernelExC")
        if name.startswith("_cu") and call in answered:
            lines.append(f".globl {name}\nfunction {name}\njump {call}")
    source, original = builder.folder / "cute.S", folder / "liboriginal.so"
    source.write_text("\n".join([*lines, ""]), encoding="utf-8")
    builder.link(original, [source])  # only for its name, under which the real one is not replaced
    needed = [SOURCE / "libraries/cute.c", "-Wl,--no-as-needed", runtime, driver, original]
    builder.link(folder / _CUTE, [source, *needed, "-Wl,-rpath,$ORIGIN:$ORIGIN/../stack"])
    original.unlink()
    original.symlink_to(real)
    return folder / _CUTE


def _build_libraries(card: Card, packages: Path, builder: _Builder) -> None:
    folder = builder.folder
    redirected = {}
    builder.driver(folder / "driver", card.driver.cuda)
    if card.compat:
        builder.driver(folder / "compat", card.compat.cuda)
        for name in ("libcuda.so.1", "libcuda.so"):
            redirected[f"{card.compat_folder}/{name}"] = folder / "compat" / name
    nvml = {name for (name,) in rows_of("nvml.txt")}
    builder.library(folder / "driver/libnvidia-ml.so.1", _NVML, nvml)

    replaced = libraries_to_replace(packages)
    for name, real in replaced.items():
        constants = {"LIBRARY_VERSION": _version_of(real), "LIBRARY_PATH": json.dumps(str(real))}
        extra: list[object] = [f"-D{key}={value}" for key, value in constants.items()]
        extra += [folder / "stack" / each for each in elf.needed_libraries(real) & replaced.keys()]
        builder.library(
            folder / "stack" / name,
            _OF_THE_STACK[name.partition(".")[0]],
            elf.symbols(real, defined=True) - {name},
            [*extra, "-Wl,-rpath,$ORIGIN"],
        )
        redirected[name] = folder / "stack" / name
    runtimes = [folder / "stack" / name for name in replaced if name.startswith("libcudart")]
    if runtimes and (of_cute := _runtime_of_cute(packages, max(runtimes))):
        redirected[_CUTE] = _before_cute(of_cute, max(runtimes), builder)
    pairs = (
        f"{{{json.dumps(real)}, {json.dumps(str(ours))}}}," for real, ours in redirected.items()
    )
    header = f"#define REPLACED_LIBRARIES {' '.join(pairs)}\n"
    (folder / "replaced.h").write_text(header, encoding="utf-8")
    builder.link(folder / "redirect.so", [SOURCE / "redirect.c", "-nostdlib", "-ffreestanding"])


def with_card(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The environment of a process tree that has the card in `folder`, and no other."""
    ours = {
        "LD_LIBRARY_PATH": folder / "driver",
        "LD_PRELOAD": folder / CORE,
        "LD_AUDIT": folder / "redirect.so",
        "PYTHONPATH": folder / "python",
    }
    changed = {**environment, "SMOKEHOUSE_CARD_PACKAGE": str(SOURCE.parents[1])}
    changed.pop("CUDA_VISIBLE_DEVICES", None)
    for name, path in ours.items():
        changed[name] = os.pathsep.join(filter(None, (str(path), environment.get(name))))
    return changed
