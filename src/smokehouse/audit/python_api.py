"""Which imports the installed packages cannot meet."""

import re
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from smokehouse.audit.installation import Installation
from smokehouse.audit.package import POLICY, Package
from smokehouse.facts.model import Facts, Module, When
from smokehouse.hardware.systems import numbers
from smokehouse.probes.installed import module_name


class UnmetImport(NamedTuple):
    provider: Package
    user: str  # the importing module
    when: When
    name: str


def importable(facts: Facts) -> set[str]:
    """Modules, extension modules and packages, namespaces among them."""
    found: set[str] = set()
    for path in facts.files:
        name = module_name(path) if path.endswith((".py", ".so")) else ""
        while name and name not in found:
            found.add(name)
            name = name.rpartition(".")[0]
    return found


class _Provider:
    def __init__(self, facts: Facts) -> None:
        self.modules, self.importable = facts.modules, importable(facts)
        self._keeps_old_names = "keeps-old-names" in facts.stamps

    @cached_property
    def names_anywhere(self) -> set[str]:
        return {name for module in self.modules.values() for name in module.names.split("\n")}

    def lacks(self, module: str, names: tuple[str, ...]) -> list[str]:
        missing = self._lacks(module, names)
        if self._keeps_old_names:  # transformers 5 serves its former fast classes under both names.
            return [name for name in missing if not re.search(r"(_fast|Fast)$", name)]
        return missing

    def _lacks(self, module: str, names: tuple[str, ...]) -> list[str]:
        if module not in self.importable:
            is_alias = self._keeps_old_names and module.rpartition(".")[2] in self.names_anywhere
            return [] if is_alias else [module]
        source = self.modules.get(module)
        if source is None:
            return []
        # A lazy module hands out names that are defined elsewhere in its package.
        known = self.names_anywhere if source.is_dynamic else source.names.split("\n")
        wanted = (f"{module}.{name}" for name in names if name not in known and name[:2] != "__")
        return [name for name in wanted if name not in self.importable]


def unmet_imports(
    installation: Installation, user: str, modules: Mapping[str, Module]
) -> Iterator[UnmetImport]:
    """Of the package `user`, from those other packages whose definitions were read."""
    providers: dict[str, tuple[Package, _Provider]] = {}
    for package in installation.packages.values():
        if package.facts and package.facts.modules and package.name != user:
            tops = {name for name in package.facts.modules if "." not in name}
            providers |= dict.fromkeys(tops, (package, _Provider(package.facts)))
    for importer, module in modules.items():
        for each in module.imports:
            if found := providers.get(each.module.partition(".")[0]):
                package, provider = found
                for name in provider.lacks(each.module, each.names):
                    yield UnmetImport(package, importer, each.when, name)


def is_installed(top: str, installation: Installation) -> bool:
    """Whether a top-level module is the stack's Python's own, or some wheel's."""
    if top in installation.owners or _is_standard(top, installation.stack.python):
        return True
    if top in POLICY["of-setuptools"]:
        # Only our images are known to hold nothing but their lock.
        return "setuptools" in installation.packages or not installation.is_image
    # nvidia-cutlass-dsl keeps `cutlass` in an inner folder, and puts that on the path.
    for package in installation.packages.values():
        extends_path = any(path.endswith(".pth") for path in package.files)
        if extends_path and any(f"/{top}/" in path for path in package.files):
            return True
    return False


def _is_standard(top: str, python: str) -> bool:
    """The stack's Python may be another than ours."""
    for version, modules in POLICY["added-to-python"].items():
        if top in modules:
            return numbers(python) >= numbers(version)
    for version, modules in POLICY["removed-from-python"].items():
        if top in modules:
            return numbers(python) < numbers(version)
    return top in sys.stdlib_module_names
