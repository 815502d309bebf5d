"""All that importing some modules loads, and what is missing on the way."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from smokehouse.audit.package import POLICY, Package
from smokehouse.audit.python.modules import Module, Modules
from smokehouse.audit.python.names import Names
from smokehouse.audit.python.source import Import
from smokehouse.audit.python.steps import (
    ALL_ERRORS,
    IMPORT_ERROR,
    NOT_FOUND,
    Errors,
    Opening,
    Step,
    Steps,
)


class Unmet(NamedTuple):
    user: Module
    name: str  # dotted
    provider: Package | None  # None if no package has its top-level module
    error: str


class Imports:
    """Of one installation. A root is a module, or `module:function` for one that is also called."""

    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.steps, self.names = Steps(self.modules), Names(self.modules)
        self.loading, self._vendored = cache(self._loading), cache(_vendored)

    def _loading(self, roots: tuple[str, ...]) -> "Loading":
        return Loading(self, roots)

    def unmet(self, user: Module, imported: Import) -> Iterator[Unmet]:
        top = imported.module.partition(".")[0]
        if provider := self.modules.find(imported.module):
            # A package agrees with itself, and asking would double the time.
            if provider.package is not user.package:
                for name in imported.names:
                    if self.names.lacks_name(provider, name, user.package):
                        yield Unmet(user, f"{provider.name}.{name}", provider.package, IMPORT_ERROR)
        elif nearest := self.modules.nearest(imported.module):
            if self.names.lacks_module(imported.module):
                yield Unmet(user, imported.module, nearest.package, NOT_FOUND)
        elif self.modules.is_absent(top) and top not in self._vendored(user.package):
            yield Unmet(user, top, None, NOT_FOUND)


def _vendored(package: Package) -> set[str]:
    """Ray and setuptools put a folder of their own on the path."""
    pattern = re.compile(rf"/(?:{POLICY['vendor-folder']})/(\w+)")
    return set(pattern.findall("\n".join(package.files)))


class Loading:
    def __init__(self, imports: Imports, roots: tuple[str, ...]) -> None:
        self._imports, self._modules = imports, imports.modules
        # Each module that is reached, with the errors in it that would stop the work.
        self.fatal_errors: dict[Module, Errors] = {}
        self.importers: dict[Module, Module] = {}
        self.unmet: dict[Unmet, None] = {}  # those that stop it, in the order that they are met
        self.openings: dict[tuple[Module, Opening], None] = {}  # the same
        self._uses: set[tuple[Package, Package]] = set()
        self._waiting: deque[Module] = deque()
        for root in roots:
            name, _, function = root.partition(":")
            self._reach(name, None, ALL_ERRORS)
            if function and (module := self._modules.find(name)):
                self._take(imports.steps.of_function(module, function), module, ALL_ERRORS)
        while self._waiting:
            module = self._waiting.popleft()
            self._take(imports.steps.of_module(module), module, self.fatal_errors[module])

    def needs(self, module: Module) -> bool:
        """Whether the work stops if the module cannot be imported."""
        return IMPORT_ERROR in self.fatal_errors.get(module, ())

    @property
    def needed(self) -> list[Module]:
        return [module for module in self.fatal_errors if self.needs(module)]

    def used_by(self, user: Package) -> set[Package]:
        """The packages that it cannot do without, and imports itself."""
        return {provider for importer, provider in self._uses if importer is user}

    def way_to(self, module: Module) -> list[Module]:
        """From a root, the last module of each package on the way."""
        way = [module]
        seen = {module}
        while (importer := self.importers.get(module)) and importer not in seen:
            if importer.package is not module.package:
                way.append(importer)
            seen.add(module := importer)
        return way[::-1]

    def _reach(self, name: str, importer: Module | None, errors: Errors) -> None:
        module = self._modules.nearest(name)
        while module and not errors <= (known := self.fatal_errors.get(module, frozenset())):
            self.fatal_errors[module] = known | errors
            if importer and (module not in self.importers or IMPORT_ERROR in errors - known):
                self.importers[module] = importer
            self._waiting.append(module)
            module = self._modules.find(module.name.rpartition(".")[0])

    def _take(self, steps: Iterable[Step], module: Module, fatal: Errors) -> None:
        for action, passes_on in steps:
            errors = fatal & passes_on
            if isinstance(action, Opening):
                if action.error in errors:
                    self.openings[module, action] = None
            elif errors:
                self._follow(action, module, errors)
                if IMPORT_ERROR in errors:
                    unmet = self._imports.unmet(module, action)
                    self.unmet |= {each: None for each in unmet if each.error in errors}
                is_unguarded = NOT_FOUND in passes_on
                if (
                    is_unguarded
                    and NOT_FOUND not in fatal
                    and self._imports.steps.is_absent(action)
                ):
                    return  # The module gives up here, and its importer does without it.

    def _follow(self, imported: Import, importer: Module, errors: Errors) -> None:
        self._reach(imported.module, importer, errors)
        module = self._modules.find(imported.module)
        if module and module.path and IMPORT_ERROR in errors:
            self._uses.add((importer.package, module.package))
        if not (module and module.is_folder):
            return
        for name in imported.names:
            if self._modules.find(f"{module.name}.{name}"):
                # A name that the package binds itself hides the submodule.
                if not (module.source and name in module.source.definitions):
                    self._reach(f"{module.name}.{name}", importer, errors)
            elif origin := self._imports.names.lazy_origin(module, name):
                # A lazy module hands out a stand-in for what needs a package that is not there.
                self._reach(origin, importer, errors - {NOT_FOUND})
