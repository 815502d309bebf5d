"""Targets and the ways people spell them."""

import re
from dataclasses import dataclass

from smokehouse.hardware import table


@dataclass(frozen=True)
class Target:
    name: str

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("sm")

    @property
    def capability(self) -> int:
        """75 for sm75, and 0 for a CPU."""
        return int(self.name[2:]) if self.is_gpu else 0

    def __str__(self) -> str:
        return self.name


def fold_spelling(spelling: str) -> str:
    word = re.sub(r"[\s_-]|nvidia|tesla|geforce", "", spelling.lower())
    return re.sub(r"^(?:sm)?(\d+)\.(\d)$", r"sm\1\2", word)


_PRODUCTS: dict[str, list[str]] = table("targets")
TARGETS = tuple(Target(name) for name in _PRODUCTS)
SPELLINGS = tuple(word for name, products in _PRODUCTS.items() for word in (name, *products))
_BY_SPELLING = {
    fold_spelling(word): target
    for target in TARGETS
    for word in (target.name, *_PRODUCTS[target.name])
}


def find_target(spelling: str) -> Target | None:
    return _BY_SPELLING.get(fold_spelling(spelling))


def usual_product(target: Target) -> str:
    """Such as T4; nothing for a CPU."""
    return next(iter(_PRODUCTS[target.name]), "").upper() if target.is_gpu else ""


def find_product(name: str) -> Target | None:
    """From a name as the driver gives it, such as "NVIDIA A100-SXM4-80GB"."""
    words = re.split(r"[\s-]+", name.strip())
    if "ada" in name.lower():
        return Target("sm89")
    runs = (words[start : start + n] for n in (3, 2, 1) for start in range(len(words)))
    return next(filter(None, (find_target("".join(run)) for run in runs)), None)
