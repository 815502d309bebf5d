"""What is audited: packages, what could be read of them, and the system under them."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from smokehouse.facts.model import Facts
from smokehouse.hardware.systems import System
from smokehouse.matrix.stack import Stack

POLICY: dict[str, Any] = tomllib.loads((files(__package__) / "policy.toml").read_text("utf-8"))


def matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(POLICY[pattern], name))


@dataclass(frozen=True, eq=False)
class Package:
    name: str
    version: str
    facts: Facts | None  # None if it could not be read

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def stamp(self, name: str) -> str | None:
        return self.facts.stamps.get(name) if self.facts else None

    @cached_property
    def requires(self) -> list[Requirement]:
        found = []
        for text in self.facts.requires if self.facts else ():
            if "extra ==" in text:
                continue  # Most are, and parsing them all would slow a warm audit.
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                continue  # Old metadata has such slips, and the resolver has had its say.
            requirement.name = canonicalize_name(requirement.name)
            found.append(requirement)
        return found

    @cached_property
    def is_cuda_build(self) -> bool:
        libraries = self.facts.libraries if self.facts else ()
        needs = (need for library in libraries for need in library.needed)
        linked = any(need.startswith(("libcuda", "libtorch_cuda")) for need in needs)
        return linked or bool(self.stamp("cuda"))


@dataclass(frozen=True)
class Subject:
    stack: Stack
    packages: Mapping[str, Package]
    system: System
    is_image: bool  # one of ours, whose entrypoint and CUDA_HOME are known
    dtype: str | None = None
    unread: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # name: why, and the fix

    @cached_property
    def named(self) -> frozenset[str]:
        return frozenset(pin.name for pin in (*self.stack.pins, *self.stack.overrides))

    @property
    def vllm(self) -> Facts | None:
        return self.packages["vllm"].facts if "vllm" in self.packages else None

    def first(self, *names: str) -> Package | None:
        return next((self.packages[name] for name in names if name in self.packages), None)

    def package_for(self, backend: str) -> Package | None:
        return self.first(*POLICY["backends"][backend]["packages"])

    def pin_advice(self, name: str) -> str | None:
        """The fix that a declared requirement suggests, if a pin goes against one."""
        vllm = self.packages.get("vllm")
        for requirement in vllm.requires if vllm and name in self.packages else ():
            version = self.packages[name].version
            if requirement.name == name and not requirement.specifier.contains(version, True):
                return f"pin {name}{requirement.specifier}, which {vllm} declares."
        return None
