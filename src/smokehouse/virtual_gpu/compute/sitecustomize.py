"""Joins the card's Python half to torch, once a program imports that.

build.py copies this file to a folder on PYTHONPATH, and names the package in a variable.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# The program may be Smokehouse's own, of any version, so the card's copy has another name.
_ALIAS = "_smokehouse_card"


class AfterImport:
    """A finder that finds nothing itself, and calls a function once a module has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[Any], None]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                self.waiting[name](module)

            spec.loader.exec_module = execute_and_call
        return spec  # type: ignore[no-any-return]


def _join(torch: Any, finder: AfterImport) -> None:
    if not hasattr(torch._C, "_cuda_init"):  # a build for CPUs
        return
    package = Path(os.environ["SMOKEHOUSE_CARD_PACKAGE"])
    sys.modules[_ALIAS] = ModuleType(_ALIAS)
    sys.modules[_ALIAS].__path__ = [str(package)]
    for path in sorted(package.glob("engines/*/references/[!_]*.py")):
        name = ".".join((_ALIAS, *path.relative_to(package).with_suffix("").parts))
        finder.waiting.update(getattr(importlib.import_module(name), "AFTER_IMPORT", {}))
    importlib.import_module(f"{_ALIAS}.virtual_gpu.compute.dispatcher").install(finder.waiting)


def _join_bindings(module: Any) -> None:
    """cuda-bindings has a CUDA runtime inside. Cython's table of its functions is given ours."""
    import ctypes

    major = sys.modules["cuda.bindings"].__version__.partition(".")[0]
    if not (path := Path(__file__).parents[1] / f"stack/libcudart.so.{major}").exists():
        return
    runtime, python = ctypes.CDLL(str(path)), ctypes.pythonapi
    for name, capsule in module.__pyx_capi__.items():
        if function := getattr(runtime, f"{name}_v2", None) or getattr(runtime, name, None):
            python.PyCapsule_SetPointer(ctypes.py_object(capsule), function)


if __name__ == "sitecustomize":
    hook = AfterImport()
    hook.waiting["torch"] = lambda torch: _join(torch, hook)
    hook.waiting["cuda.bindings.cyruntime"] = _join_bindings
    sys.meta_path.insert(0, hook)
    sys.path.remove(str(Path(__file__).parent))  # so that the program's own is found too
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)
