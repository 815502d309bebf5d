"""What is worked out about a stack once, for all its targets."""

import re
from collections import defaultdict
from functools import cached_property

from packaging.requirements import Requirement

from smokehouse.audit import python_api
from smokehouse.audit.linkage import Linkage
from smokehouse.audit.subject import POLICY, Package, Subject, matches
from smokehouse.facts.model import When


class Survey:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.linkage = Linkage(subject)
        self.modules = subject.vllm.modules if subject.vllm else {}
        self._loaded: dict[tuple[str, ...], set[str]] = {}

    @cached_property
    def backend_modules(self) -> dict[str, list[str]]:
        return {
            backend: [
                name
                for name in filter(re.compile(entry["modules"]).fullmatch, self.modules)
                if "backends" in name or backend != "xformers" or self._imports(name, "xformers")
            ]
            for backend, entry in POLICY["backends"].items()
        }

    def _imports(self, module: str, package: str) -> bool:
        return any(each.module.startswith(package) for each in self.modules[module].imports)

    @cached_property
    def owners(self) -> dict[str, set[str]]:
        """The packages that install each top-level module."""
        owners = defaultdict(set)
        for name, package in self.subject.packages.items():
            for top in (
                {path.partition("/")[0] for path in package.facts.files} if package.facts else ()
            ):
                owners[top.partition(".")[0]].add(name)
        return owners

    @cached_property
    def clashes(self) -> dict[tuple[Package, Package], list[str]]:
        """Libraries and modules that two wheels write differently. Strays do not matter."""
        clashes = defaultdict(list)
        written: dict[str, Package] = {}
        for package in self.subject.packages.values():
            files = package.facts.files if package.facts else {}
            for path in sorted(written.keys() & files.keys()):
                first = written[path]
                differs = first.facts and first.facts.files[path] != files[path]
                if differs and matches("file-that-matters", path):
                    clashes[first, package].append(path)
            written |= dict.fromkeys(files, package)
        return clashes

    @cached_property
    def doubtful_requirements(self) -> list[tuple[Package, Requirement]]:
        """Those that the stack does not meet, whether or not their markers apply."""
        packages = self.subject.packages
        return [
            (package, declared)
            for package in packages.values()
            for declared in package.requires
            if not (found := packages.get(declared.name))
            or (found.version and not declared.specifier.contains(found.version, prereleases=True))
        ]

    @cached_property
    def unmet_imports(self) -> list[tuple[Package, str, When, str]]:
        return list(python_api.unmet_imports(self.subject, self.modules))

    @cached_property
    def vllm_importable(self) -> set[str]:
        return python_api.importable(self.subject.vllm) if self.subject.vllm else set()

    @cached_property
    def called_ops(self) -> dict[str, str]:
        """Each op that vLLM's Python names, with one module that does."""
        return {op: name for name, module in self.modules.items() for op in module.ops}

    @cached_property
    def _server_modules(self) -> list[str]:
        return [name for name in self.modules if matches("server-modules", name)]

    def loaded_with(self, backends: tuple[str, ...]) -> set[str]:
        """The modules, vLLM's and others', that a server cannot start without."""
        if backends not in self._loaded:
            waiting = list(self._server_modules)
            waiting += [name for backend in backends for name in self.backend_modules[backend]]
            loaded = self._loaded[backends] = set()
            while waiting:
                if (name := waiting.pop()) and name not in loaded:
                    loaded.add(name)
                    waiting.append(name.rpartition(".")[0])
                    for each in self.modules[name].imports if name in self.modules else ():
                        if each.when == "load":
                            inner = (f"{each.module}.{item}" for item in each.names)
                            waiting += [each.module, *(n for n in inner if n in self.modules)]
        return self._loaded[backends]
