"""What an installed wheel holds, by its own RECORD, and how to load its native libraries."""

from __future__ import annotations

import csv
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from smokehouse.portable import elf
from smokehouse.portable.paths import module_name
from smokehouse.probes.outcome import Mismatch, doing

REBUILD = "build the image again from its lock, with no step that removes or replaces files."


def require(module: str) -> ModuleType:
    doing(f"importing {module}")
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise Mismatch(f"{module} cannot be imported.") from error


def first_module(*names: str, package: str) -> ModuleType | None:
    """Import the first that exists. Packages move their modules from release to release."""
    spec = importlib.util.find_spec(package)
    root = Path(spec.origin).parents[1] if spec and spec.origin else None
    for name in names if root else ():
        path = Path(str(root), *name.split("."))
        if path.with_suffix(".py").is_file() or (path / "__init__.py").is_file():
            return require(name)
    return None


def files_of(package: str) -> dict[str, Path]:
    """Each file that the wheel lists. `Distribution.files` would hide the missing ones."""
    try:
        distribution = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        fix = f"pin {package} in the stack, and take it out of `omit`; then lock and build again."
        raise Mismatch(f"{package} is not installed.", fix) from None
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return {row[0]: Path(str(distribution.locate_file(row[0]))) for row in rows if row}


def sources_mentioning(package: str, word: str) -> Iterator[tuple[str, bytes]]:
    for name, path in files_of(package).items():
        if name.endswith(".py") and path.is_file() and word.encode() in (text := path.read_bytes()):
            yield name, text


def libraries_of(package: str) -> dict[str, Path]:
    """The wheel's native libraries, less builds for other Pythons where ours has its own."""
    found = {name: path for name, path in files_of(package).items() if name.endswith(".so")}
    ours = {name for name in found if _is_for_this_python(name)}
    covered = set(map(module_name, ours))
    return {
        name: path
        for name, path in found.items()
        if name in ours or module_name(name) not in covered
        if not name.partition("/")[0].endswith(".libs")  # vendored, and loaded by their users
    }


def _is_for_this_python(file: str) -> bool:
    suffix = "." + file.rpartition("/")[2].partition(".")[2]
    return suffix in importlib.machinery.EXTENSION_SUFFIXES


def load_library(package: str, file: str, path: Path) -> None:
    """Load one library directly, past any package `__init__` that would swallow its error."""
    torch = require("torch")
    doing(f"loading {file}")
    if not path.is_file():
        raise Mismatch(f"{file} is in the {package} wheel, but not in the image.", REBUILD)
    name = module_name(file)
    is_module = f"PyInit_{name.rpartition('.')[2]}" in elf.symbols(path, defined=True)
    if is_module and not _is_for_this_python(file):
        python = "{}.{}".format(*sys.version_info)
        fix = f"pin a {package} wheel that was built for Python {python}."
        raise Mismatch(f"{file} is not built for Python {python}, which will not find it.", fix)
    try:
        if is_module:
            loader = importlib.machinery.ExtensionFileLoader(name, str(path))
            spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
            loader.exec_module(importlib.util.module_from_spec(spec))
        else:
            torch.ops.load_library(str(path))
    except Exception as error:
        raise Mismatch(f"{file} does not load.") from error


def has_cuda_kernel(op: str) -> bool:
    torch = require("torch")
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op, "CUDA"))
