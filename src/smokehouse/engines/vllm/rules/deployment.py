"""vLLM on one target: the backends that it uses there, and all that they load."""

import re
from functools import cached_property

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.installation import Installation
from smokehouse.audit.linkage import Binary
from smokehouse.audit.package import Package
from smokehouse.engines.vllm.backends import (
    BACKEND_VARIABLE,
    BACKENDS,
    PREBUILT_FLASHINFER,
    expected_backend,
    find_backend,
)
from smokehouse.engines.vllm.layout import LAYOUT, LIBRARIES, roles
from smokehouse.engines.vllm.rules.wheel import VllmWheel
from smokehouse.hardware.targets import Target
from smokehouse.portable.paths import module_name

_LAZY_CLASS = re.compile(r"""(?m)^[^#\n]*?["']([A-Za-z_][\w.]*):([A-Z]\w*)["']""")
HOPPER = 90  # where vLLM takes FlashAttention 3


class VllmDeployment(Deployment):
    def __init__(self, installation: Installation, target: Target, wheel: VllmWheel | None) -> None:
        """`wheel` is None if the stack has no vLLM, or if it could not be read."""
        super().__init__(installation, target)
        self.wheel, self.server = wheel, self.packages.get("vllm")
        self.promised = installation.stack.promised_on(target)
        moved = wheel.moved_backends if wheel else {}
        self.moved_backends = {
            name: moved[name] for name in moved if BACKENDS[name].runs_on(target)
        }
        env = dict(installation.stack.env)
        listed = wheel and wheel.settings_source
        if listed and BACKEND_VARIABLE not in listed and not installation.is_image:
            env.pop(BACKEND_VARIABLE, None)  # Only our entrypoint would turn it into the flag.
        self.forced = find_backend(env.get(BACKEND_VARIABLE, ""))
        if wheel and not self.moved_backends:  # Or else we would judge one that vLLM never takes.
            self.backend = expected_backend(
                wheel.offered, target, env, installation.is_image, installation.dtype
            )
        self.backends = sorted({*self.promised, *filter(None, [self.backend])})

    def package_for(self, backend: str) -> Package | None:
        names = (name for name in BACKENDS[backend].packages if name in self.packages)
        return self.packages.get(next(names, ""))

    @cached_property
    def backend_packages(self) -> list[Package]:
        return list(filter(None, map(self.package_for, self.backends)))

    @cached_property
    def backend_modules(self) -> list[str]:
        if not self.wheel:
            return []
        modules = [name for each in self.backends for name in self.wheel.backend_modules[each]]
        if "flash-attn" in self.backends:
            modules += self.wheel.modules_of("flash-attention")
        return modules

    def roots(self) -> list[str]:
        if not self.wheel:
            return super().roots()
        roots = ["vllm", *self.backend_modules]
        for role in roles("loaded", self.target.is_gpu):
            roots += self.wheel.modules_of(role)
        for role, functions in LAYOUT["roles"]["called"].items():
            modules = self.wheel.modules_of(role)
            roots += [f"{module}:{function}" for module in modules for function in functions]
        roots += [entry for entries in self._plugins.values() for entry in entries]
        roots += [module for _, module, _ in self.lazy_classes]
        others = (self._surely_used | self.installation.meant) - {"vllm"}
        return [*roots, *self.main_modules_of(others)]

    @cached_property
    def _plugins(self) -> dict[str, tuple[str, ...]]:
        """vLLM loads each that is installed, unless VLLM_PLUGINS chooses among them."""
        if "VLLM_PLUGINS" in self.installation.stack.env:
            return {}
        return {n: p.facts.plugins for n, p in self.packages.items() if p.facts and p.facts.plugins}

    @cached_property
    def lazy_classes(self) -> list[tuple[Package, str, str]]:
        """What plugins register of their own as "package.module:Class", to be imported later."""
        found: list[tuple[Package, str, str]] = []
        for plugin in map(self.packages.__getitem__, self._plugins):
            tops = {path.partition("/")[0].removesuffix(".py") for path in plugin.python}
            texts = (
                text for text in map(plugin.text_of, plugin.python) if "register_model" in text
            )
            named = (each for text in texts for each in _LAZY_CLASS.findall(text))
            found += [
                (plugin, module, name) for module, name in named if module.split(".")[0] in tops
            ]
        return list(dict.fromkeys(found))

    @cached_property
    def _meant_whole(self) -> set[str]:
        meant = {*self.installation.meant, *self._plugins}
        return set(filter(self.installation.is_used_whole, meant))

    @cached_property
    def _surely_used(self) -> set[str]:
        always = LAYOUT["packages"]["always-loaded"]
        return {"vllm", *always, *self._meant_whole, *(p.name for p in self.backend_packages)}

    @cached_property
    def used_packages(self) -> set[str]:
        """Of those that others load, only the libraries that are imported are known to matter."""
        if not self.wheel:
            return {package.name for package in self.backend_packages} | super().used_packages
        loaded = self.loading.used_by(self.wheel.package)
        return self._surely_used | {package.name for package in loaded}

    def calls(self, package: Package) -> bool:
        """A matrix says on which targets a backend is to work, so naming its package does not."""
        if package in self.backend_packages or not self.wheel:
            return super().calls(package)
        is_of_a_backend = any(package.name in each.packages for each in BACKENDS.values())
        return package.name in self._meant_whole and not is_of_a_backend

    def loads_late(self, package: Package) -> bool:
        return package.name == PREBUILT_FLASHINFER and "flashinfer" in self.backends

    def launches(self, binary: Binary) -> bool:
        package = binary.package
        if package is self.server:
            return True
        if package.name == "xformers":  # Later ones use torch's attention kernels.
            return "efficient_attention_forward_cutlass" in binary.library.words.split("\n")
        if package in self.backend_packages:
            # FlashInfer has libraries for one architecture each, beside its general ones.
            return binary.general_units.breadth > 1 or not self.has_other_build(binary)
        is_called = package.name == "torch" or not self.wheel or self.calls(package)
        return is_called and super().launches(binary)

    def is_commonly_used(self, binary: Binary) -> bool:
        if self.wheel and binary.package is self.server:
            return binary in self.wheel.libraries_of("experts")
        return super().is_commonly_used(binary)

    def main_binaries_of(self, package: str) -> list[Binary]:
        if not (self.wheel and package == "vllm"):
            return super().main_binaries_of(package)
        if self.cpu_libraries:
            return list(filter(None, self.cpu_libraries.values()))
        main = self.wheel.libraries_of("core") or self.entry_points(package)
        if "flash-attn" in self.backends:
            return main + self.wheel.libraries_of(self.flash_attention)
        return main

    @cached_property
    def flash_attention(self) -> str:
        """The role of the op and of the library behind vLLM's own FlashAttention here."""
        third = "flash-attention-3"
        has_third = self.wheel and self.wheel.libraries_of(third) and self.wheel.ops_of(third)
        return third if has_third and self.target.capability == HOPPER else "flash-attention-2"

    @cached_property
    def flashinfer_compiles(self) -> bool:
        """Whether FlashInfer builds its attention kernels at their first call."""
        package = self.package_for("flashinfer")
        if not (package and package.facts) or PREBUILT_FLASHINFER in self.packages:
            return False
        has_jit = any(path.startswith("flashinfer/jit") for path in package.files)
        paths = " ".join(library.path for library in package.libraries)
        return has_jit and not re.search(r"batch_(decode|prefill)|_kernels", paths)

    @cached_property
    def cpu_libraries(self) -> dict[str, Binary | None]:
        """By module, what the target's hosts load. It is None where the wheel lacks it."""
        if self.target.is_gpu or not self.wheel or self.wheel.package.is_cuda_build:
            return {}
        best = LIBRARIES["cpu"][0]
        own = self.wheel.package.build_info(self.target.name)  # if vLLM imports one for this target
        if self.target.name == "cpu-avx2":
            names = [own or best]
        else:
            names = [best, *filter(None, [own])]  # with bfloat16, and without
        by_module = {module_name(binary.library.path): binary for binary in self.wheel.binaries}
        return {name: by_module.get(name) for name in names}
