"""An installation on one target, and which of its libraries are loaded there."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from smokehouse.audit.findings import Guess
from smokehouse.audit.installation import Installation
from smokehouse.audit.linkage import Binary
from smokehouse.audit.package import POLICY, Package, matches
from smokehouse.audit.python.loading import Loading
from smokehouse.hardware import compat
from smokehouse.hardware.systems import numbers
from smokehouse.hardware.targets import Target
from smokehouse.virtual_gpu.cards import names_of_cards

_FOR_A_CUDA = re.compile(r"cu(?:da)?_?(1\d)(\d)?(?!\d)")  # libbitsandbytes_cuda128.so
_FOR_A_CARD = re.compile(r"(?<![a-z])sm_?(\d{2,3})")  # sgl_kernel/sm90/common_ops.so


def cuda_of(binary: Binary) -> tuple[int, int | None] | None:
    """The major and the minor version that its path names."""
    found = _FOR_A_CUDA.search(binary.library.path)
    return (int(found[1]), int(found[2]) if found[2] else None) if found else None


def for_cuda(builds: Sequence[Binary], torch_cuda: str) -> list[Binary]:
    """Those for torch's CUDA, or else for the nearest release of its major version."""
    major, minor = (*numbers(torch_cuda), 0, 0)[:2]
    minors = {}
    for binary in builds:
        if (own := cuda_of(binary)) and own[0] == major:
            minors[binary] = own[1] or 0
    earlier = [each for each in minors.values() if each <= minor]
    best = max(earlier) if earlier else min(minors.values(), default=None)
    return [binary for binary in minors if minors[binary] == best]


def for_card(builds: Sequence[Binary], capability: int) -> list[Binary]:
    """Those named for the card, or else the newest that have code for it."""
    named = {}
    for binary in builds:
        if found := _FOR_A_CARD.search(binary.library.path):
            named[binary] = int(found[1])
    if capability in named.values():
        return [binary for binary in named if named[binary] == capability]
    running = [binary for binary in named if binary.runs_on(capability)]
    return [binary for binary in running if named[binary] == max(map(named.__getitem__, running))]


class Deployment:
    """The named packages are the ones in use, unless a subclass knows its server better."""

    def __init__(self, installation: Installation, target: Target) -> None:
        self.installation, self.target = installation, target
        self.packages, self.linkage = installation.packages, installation.linkage
        self.cards = names_of_cards(target, installation.stack.target_names)
        self.host_driver = installation.stack.drivers.get(target)
        self.driver = self.host_driver  # the one whose libraries run CUDA
        if installation.stack.compat and self.host_driver and self.fits_compat(self.host_driver):
            self.driver = installation.offered_compat["version"]
        self.server: Package | None = None  # the one that serves models
        self.backend: str | None = None  # the one that runs unasked

    def fits_compat(self, driver: str) -> bool:
        """Whether forward-compatible libraries would be used on this driver."""
        rule = self.installation.offered_compat
        return compat.is_used(rule, driver, self.target.capability, self.cards)

    @cached_property
    def used_packages(self) -> set[str]:
        """Those whose failure to load stops the work."""
        installation = self.installation
        return {
            *filter(installation.is_used_whole, installation.listed),
            *(installation.named - installation.listed),
            "torch",
        }

    def main_modules_of(self, names: Iterable[str]) -> list[str]:
        modules = self.installation.imports.modules
        packages = (self.packages[name] for name in sorted(names) if name in self.packages)
        return [module.name for each in packages if (module := modules.main_module_of(each))]

    def roots(self) -> list[str]:
        """The modules that the work starts by importing."""
        return self.main_modules_of(self.used_packages | self.installation.named)

    @cached_property
    def loading(self) -> Loading:
        return self.installation.imports.loading(tuple(self.roots()))

    def calls(self, package: Package) -> bool:
        """Whether the work runs a package's kernels, and does not only load it."""
        return package.name in self.used_packages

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
        is_named = self._is_named_for_use(binary.package.name)
        return is_named and binary.package.name != "torch" and binary.is_for_many_gpus

    def _is_named_for_use(self, name: str) -> bool:
        is_named = name in self.installation.named
        return is_named and (name in self.used_packages or self.installation.is_used_whole(name))

    def pin_advice(self, name: str) -> Guess | None:
        """The fix that the server's own requirements suggest, if a pin goes against one."""
        for package, declared in self.installation.unmet_requirements:
            if package is self.server and declared.name == name and name in self.packages:
                return Guess(f"{name}{declared.specifier}", f", which {package} declares")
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
        is_needed = self._is_named_for_use(package)
        chosen = self._one_build_of_each(self.entry_points(package), is_needed)
        return self._without_optional_bindings(chosen)

    def known_main_binaries(self, package: str) -> list[Binary]:
        pattern = re.compile(POLICY["main-libraries"][package])
        return [b for b in self.linkage.of_package[package] if pattern.fullmatch(b.library.path)]

    def entry_points(self, package: str) -> list[Binary]:
        """The libraries that a package may load by itself, and not through another."""
        binaries = self.linkage.of_package[package]
        return [binary for binary in binaries if not (binary.is_plug_in or binary.is_private)]

    def _one_build_of_each(self, binaries: Iterable[Binary], is_needed: bool) -> list[Binary]:
        """Where no name tells which build is taken, it is one that loads, or else none at all."""
        families = defaultdict(list)
        for binary in binaries:
            families[binary.family].append(binary)
        torch = self.packages.get("torch")
        torch_cuda = (torch and torch.build_info("cuda")) or ""
        chosen = []
        for family in families.values():
            fitting = for_cuda(family, torch_cuda) or family
            fitting = for_card(fitting, self.target.capability) or fitting
            if sound := next(filter(self.linkage.is_sound, fitting), None):
                chosen.append(sound)
            elif len(fitting) == 1 or is_needed:
                chosen.append(fitting[-1])
        return chosen

    def _without_optional_bindings(self, binaries: list[Binary]) -> list[Binary]:
        """Where some of a package's libraries link, those that do not are for other systems."""
        return [each for each in binaries if not self._is_for_another_system(each)] or binaries

    def _is_for_another_system(self, binary: Binary) -> bool:
        """In a package that is meant to be used, one for another CUDA is a fault and no option."""
        missing = self.linkage.missing_libraries(binary)
        if binary.package.name in self.installation.meant:
            of_the_stack = [need for need in missing if matches("stack-library", need)]
            return bool(missing) and not any(map(self.linkage.has_other_version, of_the_stack))
        return bool(missing)

    @cached_property
    def required(self) -> list[Binary]:
        """The libraries that the default path or a promised backend loads."""
        used = sorted(self.used_packages & self.main_binaries.keys())
        main = [binary for name in used for binary in self.main_binaries[name]]
        return self.linkage.closure([*main, *self._imported_binaries(), *self._opened_binaries()])

    def _imported_binaries(self) -> list[Binary]:
        """cv2's `__init__` swaps itself for cv2/cv2.abi3.so, so that counts with its folder."""
        paths: set[str] = set()
        for module in self.loading.needed:
            twin = self.installation.imports.modules.find(f"{module.name}.{module.name}")
            paths.update(each.path for each in (module, twin) if each)
        return [binary for binary in self.linkage.binaries if binary.library.path in paths]

    def _opened_binaries(self) -> list[Binary]:
        """Those that Python opens by name as it loads."""
        opened = []
        for module, opening in self.loading.openings:
            own = self.linkage.of_package[module.package.name]
            starts = tuple(word for word in opening.words if word.startswith(("lib", "_")))
            if opening.name:
                opened += self.linkage.named(opening.name)[:1]
            elif starts:
                named = (binary for binary in own if binary.library.file.startswith(starts))
                opened += self._one_build_of_each(named, is_needed=True)
        return opened

    @cached_property
    def loadable(self) -> dict[Binary, bool]:
        """Each library that some feature loads, and whether it is required."""
        optional = [binary for binaries in self.main_binaries.values() for binary in binaries]
        for name in sorted(self.installation.meant & self.linkage.of_package.keys()):
            if name not in POLICY["main-libraries"] and self.installation.is_used_whole(name):
                optional += self._one_build_of_each(self.entry_points(name), is_needed=False)
        if self.server:
            optional += self.linkage.of_package.get(self.server.name, [])
        loadable = dict.fromkeys(self.required, True)
        for binary in self.linkage.closure(optional):
            loadable.setdefault(binary, False)
        return loadable
