"""Targets and the ways people spell them."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from smokehouse.errors import suggest
from smokehouse.files import own_table

X86, ARM = "x86_64", "aarch64"
OCI_ARCHES = {X86: "amd64", ARM: "arm64"}  # as images and Kubernetes name them
_ARCHES = {"x8664": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}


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


_TABLE = own_table("hardware/targets.toml")
_PRODUCTS: dict[str, list[str]] = _TABLE["products"]
_VARIANT = re.compile(_TABLE["variant"], re.I)
TARGETS = tuple(Target(name) for name in _PRODUCTS)
SPELLINGS = tuple(word for name, products in _PRODUCTS.items() for word in (name, *products))
_BY_SPELLING = {
    fold_spelling(word): target
    for target in TARGETS
    for word in (target.name, *_PRODUCTS[target.name])
}


def card_name(written: str) -> str:
    """From a cloud's instance type, or from a node's label with or without its key."""
    name = re.sub(r"^[\w./-]+(=|: +)", "", written.strip()).strip("\"'")
    instances = _TABLE["instances"].items()
    return next((card for pattern, card in instances if re.fullmatch(pattern, name, re.I)), name)


def _without_variants(name: str) -> str:
    whole = re.sub(r"(?i)[\s_-]+mig[\s_-]+(\dc\.)?\dg\.\d+gb\S*", "", name)  # of a slice
    words = (word for word in re.split(r"[\s_-]+", whole) if not _VARIANT.fullmatch(word))
    return fold_spelling("".join(words))


def _product_in(name: str) -> str | None:
    """Words such as SXM4 and 80GB may stand around it. Any other may name another product."""
    name = card_name(name)
    if (folded := fold_spelling(name)) in _BY_SPELLING:
        return folded
    folded = _without_variants(name)
    for pattern, product in _TABLE["series"].items():
        if re.fullmatch(pattern, folded):
            return str(product)
    spellings = (folded, folded.removesuffix("ti"))
    return next((each for each in spellings if each in _BY_SPELLING), None)


def find_target(spelling: str) -> Target | None:
    """By its own name, a product's, or that which nvidia-smi prints: "NVIDIA A100-SXM4-80GB"."""
    return _BY_SPELLING.get(_product_in(spelling) or "")


def usual_product(target: Target) -> str:
    """Such as T4; nothing for a CPU."""
    return next(iter(_PRODUCTS[target.name]), "").upper() if target.is_gpu else ""


def find_product(name: str) -> Target | None:
    """From a report, where a name is never mistyped, and may have any words around it."""
    words = re.split(r"[\s-]+", card_name(name))
    runs = (words[start : start + n] for n in (len(words), 3, 2, 1) for start in range(len(words)))
    return next(filter(None, (find_target(" ".join(run)) for run in runs)), None)


def nearest_target(spelling: str) -> str:
    """A fix for a name that is not known. A card of another architecture would mislead."""
    word = _without_variants(card_name(spelling))[:100]
    near = difflib.get_close_matches(word, _BY_SPELLING, n=10, cutoff=0.7)
    near = [each for each in near if sorted(each) == sorted(word)] or near  # two keys swapped
    if len({_BY_SPELLING[each] for each in near}) == 1:
        return suggest(near[0], SPELLINGS)
    return "name its architecture, as in sm86. `nvidia-smi --query-gpu=compute_cap` prints it."


def find_arch(spelling: str) -> str | None:
    return _ARCHES.get(re.sub(r"[\s_-]|linux/", "", spelling.lower()))


def arches_of(names: Iterable[str]) -> set[str]:
    """A product that shares its board with an Arm processor is never beside another."""
    return {ARM if _product_in(name) in _TABLE["beside-arm"] else X86 for name in names}


def host_of(name: str) -> str | None:
    """The processor beside a product. None for an architecture, which may be beside either."""
    return None if _product_in(name) == str(find_target(name)) else arches_of([name]).pop()
