"""One package as the audit sees it, and the policy on what its bytes cannot say."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from smokehouse.errors import Unavailable
from smokehouse.facts.archive import deflated_text
from smokehouse.facts.model import Damaged, Facts, Library
from smokehouse.files import own_table

POLICY = own_table("audit/policy.toml")


def matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(POLICY[pattern], name))


def requirements_in(texts: Iterable[str]) -> list[Requirement]:
    found = []
    for text in texts:
        if "extra ==" in text:
            continue  # Most are, and parsing them all would slow a warm audit.
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue  # Old metadata has such slips, and the resolver has had its say.
        requirement.name = canonicalize_name(requirement.name)
        found.append(requirement)
    return found


class Unread(NamedTuple):
    why: str
    fix: str


@dataclass(frozen=True, eq=False)
class Package:
    name: str
    version: str
    facts: Facts | None  # None if it could not be read

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def files(self) -> Mapping[str, int]:
        """The CRC of each file, by the path that it is installed to."""
        return self.facts.files if self.facts else {}

    @property
    def libraries(self) -> tuple[Library, ...]:
        return self.facts.libraries if self.facts else ()

    @property
    def python(self) -> Mapping[str, bytes]:
        return self.facts.python if self.facts else {}

    def text_of(self, path: str) -> str:
        """Of a Python file. It is empty if there is none."""
        try:
            return deflated_text(self.python[path]) if path in self.python else ""
        except Damaged as damage:
            fix = "get the wheel again; if it is still damaged, try another build."
            raise Unavailable(f"{path} of {self} is damaged: {damage}.", fix) from None

    def build_info(self, name: str) -> str | None:
        return self.facts.build_info.get(name) if self.facts else None

    @cached_property
    def requires(self) -> list[Requirement]:
        return requirements_in(self.facts.requires if self.facts else ())

    @cached_property
    def is_cuda_build(self) -> bool:
        needs = (need for library in self.libraries for need in library.needed)
        linked = any(need.startswith(("libcuda", "libtorch_cuda")) for need in needs)
        return linked or bool(self.build_info("cuda"))
