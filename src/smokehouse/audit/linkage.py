"""What the dynamic loader would make of a stack's libraries. The same for every target."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from smokehouse.audit.package import Package, matches
from smokehouse.facts.model import Library, Units
from smokehouse.hardware.cuda import code_runs_on
from smokehouse.hardware.systems import DRIVER_LIBRARIES, EVERYWHERE, System, numbers

_TORCH_SYMBOL = re.compile(r"_Z[A-Z]{0,4}(2at|3c10|5torch|6caffe2|8pybind11)|aoti_torch_|torch_")
_BROAD = 3  # architectures. A library that is built for fewer is meant for those alone.
_GIVEN = EVERYWHERE | DRIVER_LIBRARIES
_TORCH_LIBRARIES = ("libtorch.so", "libtorch_python.so")  # `import torch` has loaded them


def ptx_needed(units: Units, capability: int) -> int | None:
    """0 if machine code runs on the GPU, else the oldest PTX version that does, else None."""
    versions = [
        code.ptx
        for code in units.codes
        if code_runs_on(capability, code.architecture, code.suffix, bool(code.ptx))
    ]
    return min(versions, default=None)


@dataclass(frozen=True, eq=False)
class Binary:
    package: Package
    library: Library

    def __str__(self) -> str:
        return f"{self.library.path} ({self.package})"

    @cached_property
    def exports(self) -> frozenset[str]:
        return frozenset(self.library.exports.split("\n"))

    @cached_property
    def newest_versions(self) -> dict[str, str]:
        """Such as GLIBC: GLIBC_2.34."""
        return {v.rpartition("_")[0]: v for v in sorted(self.library.versions, key=numbers)}

    @cached_property
    def is_plug_in(self) -> bool:
        return any(matches("plug-in", need) for need in self.library.needed)

    @cached_property
    def is_private(self) -> bool:
        """Only its own wheel's libraries have its folder on their search path."""
        return matches("private-library", self.library.path)

    @cached_property
    def general_units(self) -> Units:
        """The kernels that are built for every GPU that the library is meant for.

        Others, for a few architectures alone, are normal. They would make a library seem to support
        a target on which its everyday kernels cannot load. They may even be the majority, so the
        general ones are told by reaching down to the oldest GPU, and strays by being few.
        """
        groups = self.library.units
        a_tenth = sum(units.number for units in groups) / 10
        broad = [units for units in groups if units.breadth >= _BROAD and units.number >= a_tenth]
        if broad:
            return max(broad, key=lambda units: (-units.codes[0].architecture, units.number))
        return max(groups, key=lambda units: units.breadth * units.number)

    @property
    def is_for_many_gpus(self) -> bool:
        return self.general_units.breadth >= _BROAD

    def runs_on(self, capability: int) -> bool:
        return bool(self.library.units) and ptx_needed(self.general_units, capability) is not None

    @cached_property
    def family(self) -> str:
        """The same for builds of one library for several CUDAs, torches or Pythons."""
        return re.sub(r"\d+|cuda|cpu|rocm|xpu|nocublaslt|[-_]", "", self.library.path)


class Linkage:
    def __init__(self, packages: Mapping[str, Package], system: System) -> None:
        self._packages, self._system = packages, system
        self.of_package = {
            name: [Binary(package, library) for library in package.facts.libraries]
            for name, package in packages.items()
            if package.facts
        }
        self._by_name: dict[str, list[Binary]] = defaultdict(list)
        for binary in self.binaries:
            if "/stubs/" not in binary.library.path:
                for name in {binary.library.file, binary.library.soname} - {""}:
                    self._by_name[name].append(binary)
        self.providers = cache(self._providers)
        self.missing_libraries = cache(self._missing_libraries)
        self.from_system = cache(self._from_system)
        self.missing_symbols = cache(self._missing_symbols)

    @cached_property
    def binaries(self) -> list[Binary]:
        return [binary for binaries in self.of_package.values() for binary in binaries]

    def named(self, name: str) -> list[Binary]:
        return self._by_name.get(name, [])

    def has_other_version(self, need: str) -> bool:
        stem = need.partition(".so")[0] + ".so"
        return any(binary.library.file.startswith(stem) for binary in self.binaries)

    def is_given(self, name: str) -> bool:
        """By a wheel, the driver or the system."""
        return name in _GIVEN or name in self._system.libraries or name in self._by_name

    def _providers(self, name: str, user: Binary) -> list[Binary]:
        """A package's own copy wins, then torch's or NVIDIA's, which `import torch` has loaded."""
        found = self._by_name.get(name, [])
        if own := [binary for binary in found if binary.package is user.package]:
            return own
        public = [binary for binary in found if not binary.is_private]
        if shared := [b for b in public if re.match("nvidia-|torch$", b.package.name)]:
            return shared
        if matches("plug-in", name):  # PyNvVideoCodec's FFmpeg is on no path that torchcodec has.
            declared = {requirement.name for requirement in user.package.requires}
            return [binary for binary in public if binary.package.name in declared]
        # Another package's copy of CUDA is there for itself.
        return [] if matches("stack-library", name) else public

    def closure(self, roots: Iterable[Binary]) -> list[Binary]:
        found = list(dict.fromkeys(roots))
        seen = set(found)
        for binary in found:
            for need in binary.library.needed:
                new = [each for each in self.providers(need, binary) if each not in seen]
                seen.update(new)
                found += new
        return found

    def _from_system(self, binary: Binary) -> list[str]:
        """Needs that no wheel and no driver meets, and that not every Linux does."""
        needs = (need for need in binary.library.needed if need not in _GIVEN)
        return [need for need in needs if not self.providers(need, binary)]

    def _missing_libraries(self, binary: Binary) -> list[str]:
        return [n for n in self.from_system(binary) if n not in self._system.libraries]

    def _missing_symbols(self, binary: Binary) -> list[str]:
        """Only those that the stack's own libraries ought to have: the system's are not known."""
        imports = binary.library.imports
        if any(need.startswith(("libtorch", "libc10")) for need in self.from_system(binary)):
            return []  # The library rule reports that, and every symbol would follow from it.
        roots = [binary]
        if any(map(_TORCH_SYMBOL.match, imports)):
            for name in _TORCH_LIBRARIES:
                roots += self.providers(name, binary)
        others = self.closure(roots)[1:]
        if not others or any(other.library.defect for other in others):
            return []
        missing = set(imports)
        for other in others:
            if not missing:
                break  # Splitting a library's exports is most of a warm audit.
            missing -= other.exports
        return sorted(symbol for symbol in missing if self.owner(symbol, binary))

    def owner(self, symbol: str, binary: Binary) -> Package | None:
        """The package that ought to have a symbol: by its version, its namespace or its prefix."""
        if versioned_by := binary.library.imports[symbol]:
            return next((each.package for each in self.providers(versioned_by, binary)), None)
        if _TORCH_SYMBOL.match(symbol):
            return self._packages.get("torch") if self.of_package.get("torch") else None
        prefix = re.match(r"_ZNK?\d+[a-z_]{3,}|_*[a-z]{4,}(?=[A-Z_])", symbol)
        if not prefix or "std" in prefix[0] or "__gnu" in prefix[0] or symbol.startswith("__c"):
            return None
        for need in binary.library.needed:
            for provider in self.providers(need, binary):
                if f"\n{prefix[0]}" in f"\n{provider.library.exports}":
                    return provider.package
        return None

    def is_sound(self, binary: Binary) -> bool:
        own = (each for each in self.closure([binary]) if each.package is binary.package)
        if any(each.library.defect or self.missing_libraries(each) for each in own):
            return False
        return not self.missing_symbols(binary)
