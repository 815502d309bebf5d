"""What the dynamic loader would make of a stack's libraries. The same for every target."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from smokehouse.audit.subject import Package, Subject, matches
from smokehouse.facts.model import Library
from smokehouse.hardware.systems import DRIVER_LIBRARIES, EVERYWHERE, numbers

_TORCH_SYMBOL = re.compile(r"_Z[A-Z]{0,4}(2at|3c10|5torch|6caffe2|8pybind11)|aoti_torch_|torch_")
_GIVEN = EVERYWHERE | DRIVER_LIBRARIES
_TORCH_LIBRARIES = ("libtorch.so", "libtorch_python.so")  # `import torch` has loaded them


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
    def family(self) -> str:
        """The same for builds of one library for several CUDAs, torches or Pythons."""
        return re.sub(r"\d+|cuda|cpu|rocm|xpu|nocublaslt|[-_]", "", self.library.path)


class Linkage:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.of_package = {
            name: [Binary(package, library) for library in package.facts.libraries]
            for name, package in subject.packages.items()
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

    def _providers(self, name: str, user: Binary) -> list[Binary]:
        """A package's own copy wins, then one that is not bundled inside some other package."""
        found = self._by_name.get(name, [])
        own = [binary for binary in found if binary.package is user.package]
        shared = [b for b in found if re.match("nvidia-|torch$", b.package.name)]
        return own or shared or ([] if matches("stack-library", name) else found)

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
        return [n for n in self.from_system(binary) if n not in self.subject.system.libraries]

    def _missing_symbols(self, binary: Binary) -> list[str]:
        """Only those that the stack's own libraries ought to have: the system's are not known."""
        imports = binary.library.imports
        uses_torch = any(map(_TORCH_SYMBOL.match, imports))
        preloaded = [b for n in _TORCH_LIBRARIES for b in self.providers(n, binary) if uses_torch]
        others = self.closure([binary, *preloaded])[1:]
        if not others or any(
            n.startswith(("libtorch", "libc10")) for n in self.from_system(binary)
        ):
            return []
        missing = set(imports)
        for other in others:
            missing = missing and missing - other.exports
        return sorted(s for s in missing if self.owner(s, binary))

    def owner(self, symbol: str, binary: Binary) -> Package | None:
        """The package that ought to have a symbol: by its version, its namespace or its prefix."""
        if versioned_by := binary.library.imports[symbol]:
            return next((each.package for each in self.providers(versioned_by, binary)), None)
        if _TORCH_SYMBOL.match(symbol):
            return self.subject.packages.get("torch") if self.of_package.get("torch") else None
        prefix = re.match(r"_ZNK?\d+[a-z_]{3,}|_*[a-z]{4,}(?=[A-Z_])", symbol)
        if not prefix or "std" in prefix[0] or "__gnu" in prefix[0] or symbol.startswith("__c"):
            return None
        for need in binary.library.needed:
            for provider in self.providers(need, binary):
                if provider.library.exports.count(f"\n{prefix[0]}") >= 10:
                    return provider.package
        return None

    def is_sound(self, binary: Binary) -> bool:
        return not (self.missing_libraries(binary) or self.missing_symbols(binary))
