"""The modules of an installation, found as Python would find them."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

from smokehouse.audit.package import POLICY, Package
from smokehouse.audit.python.source import Source
from smokehouse.hardware.systems import numbers

_EXTENSION = re.compile(r"([\w/]+)(\.(abi3|cpython-\d+-[\w-]+))?\.so")
_MOST_REEXPORTS = 5


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    package: Package
    path: str  # a namespace has none

    @property
    def is_folder(self) -> bool:
        return not self.path or self.path.endswith("/__init__.py")

    @cached_property
    def source(self) -> Source | None:
        if self.path not in self.package.python:
            return None
        folder = self.name if self.is_folder else self.name.rpartition(".")[0]
        return Source(partial(self.package.text_of, self.path), folder)

    def __str__(self) -> str:
        return self.name.replace(".", "/")


def _files_by_module(package: Package) -> Iterator[tuple[str, str]]:
    for path in package.files:
        if path.endswith(".py"):
            yield path[:-3].removesuffix("/__init__").replace("/", "."), path
        elif path.endswith(".so") and (found := _EXTENSION.fullmatch(path)):
            yield found[1].removesuffix("/__init__").replace("/", "."), path
        elif path.endswith(".pyc"):
            yield path[:-4].removesuffix("/__init__").replace("/", "."), path


class Modules:
    def __init__(
        self, packages: Mapping[str, Package], python: str, some_unread: bool, is_image: bool
    ) -> None:
        self._packages, self._is_image = packages, is_image
        self.python, self.some_unread = python, some_unread
        self.is_absent = cache(self._is_absent)
        self._by_name: dict[str, Module] = {}
        for package in packages.values():
            for name, path in _files_by_module(package):
                # Beside a compiled module, its source says what it does.
                if path.endswith(".py") or name not in self._by_name:
                    self._by_name[name] = Module(name, package, path)
        for name, module in list(self._by_name.items()):
            while (name := name.rpartition(".")[0]) and name not in self._by_name:
                self._by_name[name] = Module(name, module.package, "")

    def find(self, name: str) -> Module | None:
        return self._by_name.get(name)

    def nearest(self, name: str) -> Module | None:
        """The module, or else the innermost package on the way to it."""
        while name and name not in self._by_name:
            name = name.rpartition(".")[0]
        return self.find(name)

    def of_package(self, package: Package) -> list[Module]:
        return self._by_package[package]

    @cached_property
    def _by_package(self) -> dict[Package, list[Module]]:
        by_package = defaultdict(list)
        for module in self._by_name.values():
            by_package[module.package].append(module)
        return by_package

    def main_module_of(self, package: Package) -> Module | None:
        """What its users import: the one named like it, or its only one."""
        tops = [each for each in self.of_package(package) if "." not in each.name and each.path]
        tops = [each for each in tops if each.name not in POLICY["stray-modules"]]
        name = package.name.replace("-", "_") + "_"
        alike = [each for each in tops if name.startswith(f"{each.name.lower()}_")]
        if alike or len(tops) == 1:
            return max(alike or tops, key=lambda each: len(each.name))
        return None

    def function(self, module: Module, name: str) -> tuple[Module, ast.FunctionDef] | None:
        """One that the module defines or imports, with the module that defines it."""
        if origin := self.origin(module, name):
            module, name = origin
            if module.source and (function := module.source.function(name)):
                return module, function
        return None

    def origin(self, module: Module, name: str) -> tuple[Module, str] | None:
        """Where a name comes from, and what it is called there."""
        for _ in range(_MOST_REEXPORTS):
            if not (module.source and (imported := module.source.imported.get(name))):
                return module, name
            if name in module.source.definitions or not (other := self.find(imported.module)):
                return None
            module, name = other, imported.names[0]
        return None

    def _is_absent(self, top: str) -> bool:
        """Whether no import can find a top-level module."""
        if top in self._by_name or top == "__main__":
            return False
        if self.some_unread or _is_standard(top, self.python):
            return False
        if top in POLICY["of-setuptools"]:
            # Only our images are known to hold nothing but their lock.
            return self._is_image and "setuptools" not in self._packages
        return top not in self._folders

    @cached_property
    def _folders(self) -> set[str]:
        """nvidia-cutlass-dsl puts a folder on the path, in which a wheel like it has `cutlass`."""
        packages = self._packages.values()
        with_pth = tuple(p.name for p in packages if any(path.endswith(".pth") for path in p.files))
        names: set[str] = set()
        for package in packages:
            if package.name.startswith(with_pth):
                names.update(name for path in package.files for name in path.split("/")[:-1])
            names.update(path.partition("/")[0] for path in package.files)
        return names


def _is_standard(top: str, python: str) -> bool:
    """The stack's Python may be another than ours."""
    for version, modules in POLICY["added-to-python"].items():
        if top in modules:
            return numbers(python) >= numbers(version)
    for version, modules in POLICY["removed-from-python"].items():
        if top in modules:
            return numbers(python) < numbers(version)
    return top in sys.stdlib_module_names
