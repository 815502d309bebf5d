"""An installation on one target, and which of its libraries are loaded there."""

import re
from collections import defaultdict
from functools import cached_property

from smokehouse.audit.installation import Installation
from smokehouse.audit.linkage import Binary
from smokehouse.audit.package import POLICY, Package
from smokehouse.hardware.targets import Target


class Deployment:
    """With no engine, the packages that were named are the ones in use. An engine knows better."""

    def __init__(self, installation: Installation, target: Target) -> None:
        self.installation, self.target = installation, target
        self.packages, self.linkage = installation.packages, installation.linkage
        self.driver = installation.stack.drivers.get(target)
        self.engine: Package | None = None
        self.backend: str | None = None  # the one that runs unasked

    @cached_property
    def used_packages(self) -> set[str]:
        """Those whose failure to load stops the work."""
        return {*self.installation.named, "torch"}

    def loads_late(self, package: Package) -> bool:
        """Whether the work needs some of a package's libraries, with no telling which."""
        return False

    def launches(self, binary: Binary) -> bool:
        """Whether the kernels of a library that is loaded are also run."""
        if binary.package.name == "torch":  # It also bundles NVIDIA's, each for its own GPUs.
            return binary.library.file == "libtorch_cuda.so"
        return not self.has_other_build(binary)

    def has_other_build(self, binary: Binary) -> bool:
        """Whether some library of the same package has code for the target."""
        siblings = self.main_binaries[binary.package.name]
        return any(sibling.runs_on(self.target.capability) for sibling in siblings)

    def is_commonly_used(self, binary: Binary) -> bool:
        """Whether many users need a library that the default path does without."""
        is_named = binary.package.name in self.installation.named
        return is_named and binary.package.name != "torch" and binary.is_for_many_gpus

    def pin_advice(self, name: str) -> str | None:
        """The fix that the engine's own requirements suggest, if a pin goes against one."""
        for package, declared in self.installation.unmet_requirements:
            if package is self.engine and declared.name == name and name in self.packages:
                return f"pin {name}{declared.specifier}, which {package} declares."
        return None

    @cached_property
    def main_binaries(self) -> dict[str, list[Binary]]:
        """By package, the libraries that using it loads."""
        return {name: self.main_binaries_of(name) for name in self.linkage.of_package}

    def main_binaries_of(self, package: str) -> list[Binary]:
        if package in POLICY["main-libraries"]:
            # If a release renames them, all its libraries are judged rather than none.
            return self.known_main_binaries(package) or self.entry_points(package)
        if package.startswith("nvidia-"):
            return []  # They are loaded by what needs them.
        return self._without_optional_bindings(self._one_build_of_each(package))

    def known_main_binaries(self, package: str) -> list[Binary]:
        pattern = re.compile(POLICY["main-libraries"][package])
        return [b for b in self.linkage.of_package[package] if pattern.fullmatch(b.library.path)]

    def entry_points(self, package: str) -> list[Binary]:
        """The libraries that a package may load by itself, and not through another."""
        binaries = self.linkage.of_package[package]
        return [binary for binary in binaries if not (binary.is_plug_in or binary.is_private)]

    def _one_build_of_each(self, package: str) -> list[Binary]:
        """bitsandbytes has a build for each CUDA. It takes one that fits, or does without."""
        families = defaultdict(list)
        for binary in self.entry_points(package):
            families[binary.family].append(binary)
        chosen = []
        for builds in families.values():
            if sound := next(filter(self.linkage.is_sound, builds), None):
                chosen.append(sound)
            elif len(builds) == 1 or package in self.installation.named:
                chosen.append(builds[-1])
        return chosen

    def _without_optional_bindings(self, binaries: list[Binary]) -> list[Binary]:
        """Where most of a package's libraries link, the few that do not are for other systems."""
        linked = [binary for binary in binaries if not self.linkage.missing_libraries(binary)]
        unlinked_count = len(binaries) - len(linked)
        if unlinked_count < len(linked):
            return linked
        return binaries

    @cached_property
    def required(self) -> list[Binary]:
        """The libraries that the default path or a promised backend loads."""
        used = sorted(self.used_packages & self.main_binaries.keys())
        return self.linkage.closure(binary for name in used for binary in self.main_binaries[name])

    @cached_property
    def loadable(self) -> dict[Binary, bool]:
        """Each library that some feature loads, and whether it is required."""
        optional = [binary for binaries in self.main_binaries.values() for binary in binaries]
        if self.engine:
            optional += self.linkage.of_package.get(self.engine.name, [])
        loadable = dict.fromkeys(self.required, True)
        for binary in self.linkage.closure(optional):
            loadable.setdefault(binary, False)
        return loadable
