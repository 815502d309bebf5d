"""An nvcc and a linker that compile only what a run asks for.

A module of FlashInfer's has hundreds of kernels in ten files or more, and a run launches a few.
units.py puts off whole files until one of their functions is called. kernels.py compiles a file
with empty kernels, and gives one its body when the card is asked for it. c/card/lazy.c starts both.
It is always the real nvcc, with the flags that FlashInfer gave.

Compiled files outlive the run that made them, so this package is copied to lie beside them.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

_ROLES = ("nvcc", "gcc", "link", "function", "kernel")  # see main.py


def install(parent: Path) -> Path:
    """The folder of the programs. ninja compiles everything again if its path changes."""
    here = Path(__file__).parent
    paths = [*sorted(here.glob("*.py")), here.parent / "c/assembly.h"]
    sources = {path.name: path.read_bytes() for path in paths}
    key = hashlib.sha256(b"".join([*sources.values(), os.fsencode(sys.executable)]))
    folder = parent / f"lazy-{key.hexdigest()[:12]}"
    if folder.exists():
        return folder
    unfinished = Path(tempfile.mkdtemp(dir=parent))
    (unfinished / "lazy").mkdir()
    for name, code in sources.items():
        (unfinished / "lazy" / name).write_bytes(code)
    (unfinished / "__main__.py").write_bytes(b"from lazy.main import main\nmain()\n")
    for role in _ROLES:
        command = shlex.join([sys.executable, "-IS", str(folder), role])
        (unfinished / role).write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
        (unfinished / role).chmod(0o755)
    try:
        unfinished.rename(folder)
    except OSError:  # Another run was first.
        shutil.rmtree(unfinished)
    return folder


def with_lazy_nvcc(environment: dict[str, str], nvcc: str, cache: Path) -> dict[str, str]:
    folder = install(cache)
    flags = f"-wrapper {folder / 'link'} {environment.get('FLASHINFER_EXTRA_LDFLAGS', '')}"
    ours = {"FLASHINFER_NVCC": str(folder / "nvcc"), "FLASHINFER_EXTRA_LDFLAGS": flags.strip()}
    return environment | ours | {"SMOKEHOUSE_NVCC": nvcc}
