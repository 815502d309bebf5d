"""What is audited: a stack's packages on a system. All here is the same for every target."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from packaging.requirements import Requirement

from smokehouse.audit.linkage import Linkage
from smokehouse.audit.package import POLICY, Package, Unread, matches
from smokehouse.audit.python.loading import Imports
from smokehouse.audit.python.modules import Modules
from smokehouse.hardware import compat, cuda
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
    # The pins that only say what is installed or locked somewhere. Nobody chose them one by one.
    listed: frozenset[str] = frozenset()
    is_whole: bool = False  # Nothing else is installed: it is a lock, an environment or an image.

    @property
    def may_build_sdists(self) -> bool:
        """Whether pip may yet give a dependency that has no wheel."""
        return not (self.is_image or self.is_whole)

    @property
    def may_have_more(self) -> bool:
        return bool(self.listed) and not self.is_whole

    @cached_property
    def versions(self) -> dict[str, str]:
        return {name: package.version for name, package in self.packages.items()}

    @cached_property
    def offered_compat(self) -> dict[str, Any]:
        """The rule of the forward-compatible libraries that it has, or that `compat` would add."""
        version = self.system.compat or compat.version_for(self.stack.drivers.values())
        return compat.rule_for(version, cuda.runtime_release(self.versions) or self.stack.cuda)

    @cached_property
    def named(self) -> frozenset[str]:
        """The packages that the user asked for, as against their dependencies."""
        return frozenset(pin.name for pin in (*self.stack.pins, *self.stack.overrides))

    @cached_property
    def meant(self) -> frozenset[str]:
        """The packages that are named because they are to be used."""
        return frozenset(pin.name for pin in self.stack.pins) - self.listed

    @cached_property
    def kernel_wheels(self) -> set[str]:
        """The dependencies that hold a named package's own kernels, as sgl-kernel does sglang's."""
        found = set()
        for package in (self.packages[name] for name in self.meant & self.packages.keys()):
            for declared in package.requires:
                stem = re.fullmatch(POLICY["kernel-wheel"], declared.name)
                if stem and package.name.startswith(stem[1]):
                    found.add(declared.name)
        return found

    def is_used_whole(self, name: str) -> bool:
        """A package that another requires may have been named for its version alone.

        Then only what importing it loads must work: numba has a library for each kind of thread.
        """
        return name not in self._dependencies or name in POLICY["main-libraries"]

    @cached_property
    def _dependencies(self) -> set[str]:
        return {declared.name for each in self.packages.values() for declared in each.requires}

    @cached_property
    def imports(self) -> Imports:
        modules = Modules(self.packages, self.stack.python, bool(self.unread), self.is_image)
        return Imports(modules)

    @cached_property
    def linkage(self) -> Linkage:
        return Linkage(self.packages, self.system)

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
        return marker_holds(str(declared.marker or ""), self.stack.python, self.stack.arch)
