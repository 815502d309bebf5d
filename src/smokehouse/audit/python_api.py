"""Which of vLLM's imports the installed packages cannot meet."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from smokehouse.audit.subject import Package, Subject
from smokehouse.facts.extract import module_name
from smokehouse.facts.model import Facts, Module, When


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
    subject: Subject, modules: Mapping[str, Module]
) -> Iterator[tuple[Package, str, When, str]]:
    """The provider, the importing module, when it imports, and the name that is missing."""
    providers: dict[str, tuple[Package, _Provider]] = {}
    for package in subject.packages.values():
        if package.facts and package.facts.modules and package.name != "vllm":
            tops = {name for name in package.facts.modules if "." not in name}
            providers |= dict.fromkeys(tops, (package, _Provider(package.facts)))
    for user, module in modules.items():
        for each in module.imports:
            if found := providers.get(each.module.partition(".")[0]):
                for name in found[1].lacks(each.module, each.names):
                    yield found[0], user, each.when, name
