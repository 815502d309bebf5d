"""What pasted text says, and each place where it names a package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from smokehouse.engines.vllm.serve_arguments import ServeArguments
from smokehouse.matrix.pins import PYTHONS, Pin

# Their compiled code is what an audit is about, so another build of one is another package.
COMPILED = frozenset(
    {"vllm", "torch", "torchvision", "torchaudio", "triton", "xformers", "flash-attn"}
    | {"flashinfer", "flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache"}
)
# A line that starts with one of these names a package, however loosely it is written.
WELL_KNOWN = COMPILED | {"transformers", "numpy"}
NOT_FROM_AN_INDEX = "was not installed from an index, so its bytes are unknown"
_OTHER_NAMES = {"pytorch": "torch", "torchtriton": "triton"}  # conda's, and everybody's
MAX_PINS = 1000


def package_name(written: str) -> str:
    name = canonicalize_name(written)
    return _OTHER_NAMES.get(name, name)


@dataclass(frozen=True)
class Mention:
    line: int
    pin: Pin
    unread: str = ""  # why its bytes cannot be read, as the end of a sentence about it
    hashes: frozenset[str] = frozenset()  # the sha256 of each wheel that a lock allows
    file: str = ""  # if it is another than the one that was given
    fix: str = ""  # for one that is unread, if the usual one does not fit

    @property
    def name(self) -> str:
        return self.pin.name

    @property
    def place(self) -> str:
        return f"line {self.line} of {self.file}" if self.file else f"line {self.line}"

    def __str__(self) -> str:
        return self.pin.version or self.pin.specifier or "any version"


@dataclass(frozen=True)
class Install:
    """One command of several. Each replaces what it needs to of the earlier ones' packages."""

    pins: tuple[Pin, ...] = ()
    constraints: tuple[Pin, ...] = ()
    has_dependencies: bool = True
    upgrades: bool = False
    removes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Server:
    """What a command that starts one gives it."""

    model: str | None = None
    arguments: ServeArguments = field(default_factory=ServeArguments)
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Pasted:
    packages: Sequence[Mention] = ()
    of_conda: Sequence[Mention] = ()  # conda's own builds, which give a dependency its version
    passed_over: Sequence[Mention] = ()  # named in talk, or overruled by a better source
    indexes: Sequence[str] = ()
    settings: dict[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    pythons: Sequence[str] = PYTHONS  # those that it allows
    is_listing: bool = False  # of what is installed or locked, as against what is wanted
    is_whole: bool = False  # Nothing else is installed.
    constraints: Sequence[Mention] = ()  # They install nothing.
    overrides: Sequence[Mention] = ()  # Nor do these, which replace what packages declare.
    excluded: Sequence[str] = ()
    installs: Sequence[Install] = ()  # if one resolution of `packages` would not give the same
    as_of: str | None = None
    server: Server | None = None
    remarks: Sequence[str] = ()  # on what was passed over, and is no package


def pythons_in(allowed: SpecifierSet) -> list[str]:
    return [python for python in PYTHONS if any(f"{python}.{n}" in allowed for n in range(30))]


def exactly(line: int, name: str, version: str, unread: str = "") -> Mention:
    try:
        return Mention(line, Pin(package_name(name), f"=={Version(version.rstrip('.'))}"), unread)
    except InvalidVersion:
        unread = unread or f"has the version `{version[:40]}`, which names no release"
        return Mention(line, Pin(package_name(name)), unread)


def joined(first: Pin, second: Pin) -> Pin | None:
    """The one pin that meets both, or None if they disagree."""
    extras = tuple(sorted({*first.extras, *second.extras}))
    if not (first.version or second.version):
        both = SpecifierSet(first.specifier) & SpecifierSet(second.specifier)
        return replace(first, specifier=str(both), extras=extras)
    if first.file and second.file and first.file != second.file:
        return None
    # A wheel says more than a version, and 2.7.1+cu126 more than 2.7.1.
    for exact, other in sorted([(first, second), (second, first)], key=lambda p: not p[0].file):
        allowed = f"=={other.version}" if other.file else other.specifier
        if exact.version and SpecifierSet(allowed).contains(exact.version, prereleases=True):
            return replace(exact, extras=extras)
    return None
