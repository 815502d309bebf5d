"""A vLLM wheel, read by layout.toml. All here is the same for every target."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from smokehouse.audit.installation import Installation
from smokehouse.audit.linkage import Binary
from smokehouse.audit.python.loading import Unmet
from smokehouse.audit.python.source import Import
from smokehouse.audit.python.steps import IMPORT_ERROR
from smokehouse.engines.vllm import backends, layout
from smokehouse.engines.vllm.rules.options import Options
from smokehouse.facts.model import BuildInfoPattern, Facts, Reading
from smokehouse.hardware.targets import X86
from smokehouse.portable.paths import module_name

SAMPLER_VARIABLE: str = layout.LAYOUT["variables"]["flashinfer-sampler"]
CPU_LIBRARY_ROLES = ("cpu", "cpu-avx512", "cpu-avx2")


def _files_of(modules: Iterable[str]) -> str:
    """A pattern for their paths, as modules or as packages."""
    paths = "|".join(re.escape(module.replace(".", "/")) for module in modules)
    return rf"({paths})(/__init__)?\.py"


def _build_info() -> tuple[BuildInfoPattern, ...]:
    fallback = backends.BACKENDS[backends.FALLBACK].spellings[0]
    floor = r"(?s)def supports_compute_capability.{0,2000}?>= DeviceCapability\(\s*(\d+, \d+)"
    sampler = f"{SAMPLER_VARIABLE}: bool = (True)"
    rows = [
        ("flashinfer-from", layout.BACKEND_MODULES["flashinfer"], floor),
        ("flashinfer-sampler", layout.MODULES["settings"], sampler),
        ("backend-flag", layout.MODULES["arguments"], '"(--attention-backend)"'),
        ("knows-fallback", layout.MODULES["cuda-platform"], rf"\b({fallback})\b"),
    ]
    for role in ("cpu-avx512", "cpu-avx2"):
        names = "|".join(map(re.escape, layout.LIBRARIES[role]))
        rows.append((role, layout.MODULES["cpu-platform"], rf"import ({names})\b"))
    return tuple(BuildInfoPattern(name, _files_of(own), pattern) for name, own, pattern in rows)


def reading_of(package: str, arch: str = X86) -> Reading:
    if package != "vllm":
        return Reading(plugin_groups=(layout.LAYOUT["packages"]["plugin-groups"],), processor=arch)
    return Reading(
        op_calls=True,
        patterns=_build_info(),
        label=r'def get_name\(.{0,40}:\s+return "([\w-]+)"',  # a backend's own name
        isa_of=tuple(name for role in CPU_LIBRARY_ROLES for name in layout.LIBRARIES[role]),
        processor=arch,
    )


class VllmWheel:
    def __init__(self, installation: Installation, facts: Facts) -> None:
        self.installation, self.package = installation, installation.packages["vllm"]
        self.modules, self._imports = facts.modules, installation.imports
        self.importable = {each.name for each in self._imports.modules.of_package(self.package)}
        self.binaries = installation.linkage.of_package["vllm"]

    def __str__(self) -> str:
        return str(self.package)

    def modules_of(self, role: str) -> list[str]:
        return [name for name in layout.MODULES[role] if name in self.importable]

    def text_of(self, module: str) -> str:
        found = self._imports.modules.find(module)
        return self.package.text_of(found.path) if found else ""

    @cached_property
    def settings_source(self) -> str:
        """Of the module that lists its variables."""
        return "".join(map(self.text_of, self.modules_of("settings")))

    @cached_property
    def variables_read(self) -> set[str]:
        """Its own, wherever its Python reads one."""
        reading = re.compile(r"(?:environ(?:\.get)?[\[(]|getenv\(|= )\s*[\"'](VLLM_\w+)[\"']")
        texts = map(self.package.text_of, self.package.python)
        return {name for text in texts if "VLLM_" in text for name in reading.findall(text)}

    @cached_property
    def options(self) -> Options:
        return Options(self.package)

    def libraries_of(self, role: str) -> list[Binary]:
        return [b for b in self.binaries if module_name(b.library.path) in layout.LIBRARIES[role]]

    def ops_of(self, role: str) -> list[str]:
        """Those that the wheel's Python calls."""
        return [name for name in layout.OPS[role] if name in self.callers]

    @cached_property
    def callers(self) -> dict[str, str]:
        """Each op that the wheel's Python names, with one module that does."""
        return {op: name for name, module in self.modules.items() for op in module.ops}

    @cached_property
    def backend_modules(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for backend in backends.BACKENDS.values():
            names = [name for name in layout.BACKEND_MODULES[backend.name] if name in self.modules]
            found[backend.name] = [name for name in names if self._uses(name, backend.imports)]
        return found

    def imports_of(self, name: str) -> list[Import]:
        """As it loads, guarded or not."""
        module = self._imports.modules.find(name)
        if not (module and module.source):
            return []
        plain = (each for each in module.source.statements() if isinstance(each, Import))
        return [*plain, *module.source.imported.values()]

    def _uses(self, module: str, package: str | None) -> bool:
        return not package or any(i.module.startswith(package) for i in self.imports_of(module))

    @cached_property
    def moved_backends(self) -> dict[str, list[str]]:
        """Each backend that is not where we look, with the modules that answer to its name."""
        moved: dict[str, list[str]] = {}
        for name, module in self.modules.items():
            backend = backends.find_backend(module.label) if module.label else None
            if backend and not self.backend_modules[backend.name]:
                moved.setdefault(backend.name, []).append(name)
        return moved

    @cached_property
    def releases_reached(self) -> list[layout.Release]:
        """Up to the newest whose modules the wheel has. A fork's version number may be anything."""
        count = 1
        for position, release in enumerate(layout.RELEASES, start=1):
            by_role = (*release.names["modules"].values(), *release.names["backends"].values())
            if any(name in self.importable for names in by_role for name in names):
                count = position
        return layout.RELEASES[:count]

    @cached_property
    def offered(self) -> backends.Offered:
        floor = self.package.build_info("flashinfer-from")  # such as "7, 5"
        stack, system = self.installation.stack, self.installation.system
        return backends.Offered(
            modules=self.backend_modules,
            packages=self.installation.packages,
            bundles_flash_attention=bool(
                self.modules_of("flash-attention") or self.ops_of("flash-attention-2")
            ),
            flashinfer_from=int(floor.replace(", ", "")) if floor else None,
            knows_fallback=bool(self.package.build_info("knows-fallback")),
            fallback=backends.fallback_rule(
                self.installation.packages, system.toolkit, stack.targets, stack.promises
            ),
        )

    def unmet_in(self, names: Iterable[str], even_if_guarded: bool) -> Iterator[Unmet]:
        """What these modules import from other packages, and those lack."""
        for module in filter(None, map(self._imports.modules.find, names)):
            for action, passes_on in self._imports.steps.of_module(module):
                if isinstance(action, Import) and (even_if_guarded or IMPORT_ERROR in passes_on):
                    yield from self._imports.unmet(module, action)

    @cached_property
    def unmet_imports(self) -> list[Unmet]:
        return list(self.unmet_in(self.modules, even_if_guarded=False))
