"""What is audited: a stack's packages on a system. All here is the same for every target."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from packaging.requirements import Requirement

from smokehouse.audit.linkage import Linkage
from smokehouse.audit.package import Package, Unread, matches
from smokehouse.hardware.systems import System
from smokehouse.matrix.pins import marker_holds
from smokehouse.matrix.stack import Stack


@dataclass(frozen=True)
class Installation:
    stack: Stack
    packages: Mapping[str, Package]
    system: System
    is_image: bool  # one of ours, whose entrypoint and CUDA_HOME are known
    dtype: str | None = None
    unread: Mapping[str, Unread] = field(default_factory=dict)

    @cached_property
    def named(self) -> frozenset[str]:
        """The packages that the user asked for, as against their dependencies."""
        return frozenset(pin.name for pin in (*self.stack.pins, *self.stack.overrides))

    @cached_property
    def linkage(self) -> Linkage:
        return Linkage(self.packages, self.system)

    @cached_property
    def owners(self) -> dict[str, set[str]]:
        """The packages that install each top-level module."""
        owners = defaultdict(set)
        for name, package in self.packages.items():
            for top in {path.partition("/")[0] for path in package.files}:
                owners[top.partition(".")[0]].add(name)
        return owners

    @cached_property
    def clashes(self) -> dict[tuple[Package, Package], list[str]]:
        """Libraries and modules that two wheels write differently. Strays do not matter."""
        clashes = defaultdict(list)
        written: dict[str, Package] = {}
        for package in self.packages.values():
            for path in sorted(written.keys() & package.files.keys()):
                first = written[path]
                if first.files[path] != package.files[path] and matches("file-that-matters", path):
                    clashes[first, package].append(path)
            written |= dict.fromkeys(package.files, package)
        return clashes

    @cached_property
    def unmet_requirements(self) -> list[tuple[Package, Requirement]]:
        """Each, with the package that declares it."""
        unmet = []
        for package in self.packages.values():
            for declared in package.requires:
                if not self._meets(declared) and self._applies(declared):
                    unmet.append((package, declared))
        return unmet

    def _meets(self, declared: Requirement) -> bool:
        found = self.packages.get(declared.name)
        if not found:
            return False
        return not found.version or declared.specifier.contains(found.version, prereleases=True)

    def _applies(self, declared: Requirement) -> bool:
        return marker_holds(str(declared.marker or ""), self.stack.python)
