"""A pin: one package by version, by wheel URL, by local wheel or by git commit."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from smokehouse.credentials import userinfo_in
from smokehouse.errors import BadInput
from smokehouse.hardware.targets import X86

# The matrix's keys for the packages that a stack is about.
PIN_KEYS = {
    "vllm": "vllm",
    "torch": "torch",
    "xformers": "xformers",
    "flashinfer": "flashinfer-python",
}
PYTHONS = ("3.12", "3.11", "3.10", "3.13", "3.9", "3.8", "3.14")  # in order of preference
_LINUX = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "implementation_name": "cpython",
    "platform_python_implementation": "CPython",
    "extra": "",
}
WHEEL_FILE = r"^[\w.+!-]+\.whl$"
_GIT = re.compile(
    r"git\+(?P<address>(?:https?|ssh|file)://[^\s#]+)@(?P<commit>[0-9a-fA-F]{40})"
    r"(?:#subdirectory=(?P<subdirectory>\w[\w./-]*))?"
)
_GIT_EXAMPLE = "name @ git+https://host/repository@COMMIT"


class Invalid(BadInput, ValueError):
    """A value that cannot be used. Whoever knows its line raises it again with that."""


class GitSource(NamedTuple):
    address: str
    commit: str
    subdirectory: str

    def __str__(self) -> str:
        inner = f"#subdirectory={self.subdirectory}" if self.subdirectory else ""
        return f"git+{self.address}@{self.commit}{inner}"


@dataclass(frozen=True)
class Pin:
    name: str
    specifier: str = ""
    extras: tuple[str, ...] = ()
    marker: str = ""
    url: str | None = None
    path: Path | None = None
    git: GitSource | None = None

    @property
    def file(self) -> str | None:
        if self.url:
            return unquote(urlsplit(self.url).path.rpartition("/")[2])
        return self.path.name if self.path else None

    @property
    def version(self) -> str | None:
        """The one version that the pin allows, if it allows only one."""
        if self.file:
            return str(parse_wheel_filename(self.file)[1])
        exact = re.fullmatch(r"===?([^,*]+)", self.specifier)
        return exact[1] if exact else None

    def requirement(self) -> str:
        address = self.git or self.url or (self.path.absolute().as_uri() if self.path else None)
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        marker = f" ; {self.marker}" if self.marker else ""
        return f"{self.name}{extras}{f' @ {address}' if address else self.specifier}{marker}"

    def __str__(self) -> str:
        return self.file or self.requirement()


def linux_with(python: str, arch: str) -> dict[str, str]:
    """What markers ask of a machine, whatever the host is."""
    own = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": arch}
    return _LINUX | own


@lru_cache(maxsize=4096)
def marker_holds(marker: str, python: str, arch: str = X86, extra: str = "") -> bool:
    try:
        return not marker or Marker(marker).evaluate(linux_with(python, arch) | {"extra": extra})
    except (UndefinedComparison, UndefinedEnvironmentName):
        return False


def public_address(url: str) -> str:
    """An address that may be copied into an image's build context."""
    parts = urlsplit(url)
    if userinfo_in(url) or parts.query:
        fix = "put credentials in ~/.netrc, or in UV_INDEX_<NAME>_USERNAME and _PASSWORD."
        raise Invalid("an address in the matrix may carry no password and no query.", fix)
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\s\\$]", url):
        raise Invalid(f"`{url}` is not a web address.", "write https://host/path.")
    return url


def _wheel_pin(place: str, folder: Path) -> Pin:
    if place.startswith("file://"):
        place = unquote(urlsplit(place).path)
    if "://" in place:
        pin = Pin("", url=public_address(place))
    else:
        pin = Pin("", path=folder / Path(place.replace("\\", "/")).expanduser())
    try:
        if not re.match(WHEEL_FILE, pin.file or "", re.ASCII):
            raise InvalidWheelFilename
        return replace(pin, name=parse_wheel_filename(pin.file or "")[0])
    except (InvalidWheelFilename, InvalidVersion):
        fix = "name a wheel as it was built: name-version-python-abi-platform.whl."
        raise Invalid(f"`{pin.file}` is not a wheel's file name.", fix) from None


def _is_place(text: str) -> bool:
    return "/" in text or text.lower().endswith(".whl")


def _named(pin: Pin, name: str) -> Pin:
    if pin.name != name and (name, pin.name) != ("flashinfer-python", "flashinfer"):  # its old name
        raise Invalid(f"{pin.file} is a wheel of {pin.name}, not of {name}.", "name the right one.")
    return pin


def parse_requirement(text: str, folder: Path) -> Pin:
    """A requirement as pip takes it, or the address or path of a wheel."""
    if _is_place(text) and not re.match(r"[\w.-]+\s*(\[.*\])?\s*@", text):
        return _wheel_pin(text, folder)
    try:
        parsed = Requirement(text)
    except (InvalidRequirement, RecursionError):
        raise Invalid(f"`{text}` is not a requirement.", "write it as `name==1.2`.") from None
    name = canonicalize_name(parsed.name)
    pin = _named(_wheel_pin(parsed.url, folder), name) if parsed.url else Pin(name)
    extras, marker = tuple(sorted(parsed.extras)), str(parsed.marker or "")
    return replace(pin, specifier=str(parsed.specifier), extras=extras, marker=marker)


def _git_source(url: str) -> GitSource:
    found = _GIT.fullmatch(url)
    if not found or ".." in (found["subdirectory"] or "").split("/"):
        fix = f"write `{_GIT_EXAMPLE}`, with all 40 digits. A branch or a tag can move."
        raise Invalid("a git address must end in a commit.", fix)
    if found["address"].startswith("http"):
        public_address(found["address"])
    elif ":" in userinfo_in(found["address"]):
        raise Invalid("an address in the matrix may carry no password.", "let git keep it.")
    return GitSource(found["address"], found["commit"].lower(), found["subdirectory"] or "")


def parse_package(text: str, folder: Path) -> Pin:
    """An entry of `packages`, which may also be a commit."""
    if not re.search(r"(^|@\s*)git\+", text):
        return parse_requirement(text, folder)
    try:
        parsed = Requirement(text)
    except (InvalidRequirement, RecursionError):
        fix = f"write `{_GIT_EXAMPLE}`."
        raise Invalid("a git address needs its package's name.", fix) from None
    return Pin(
        canonicalize_name(parsed.name),
        extras=tuple(sorted(parsed.extras)),
        marker=str(parsed.marker or ""),
        git=_git_source(parsed.url or ""),
    )


def parse_pin(key: str, text: str, folder: Path) -> Pin:
    """The value of `vllm:`, `torch:`, `xformers:` or `flashinfer:`."""
    name = PIN_KEYS[key]
    if _is_place(text):
        return _named(_wheel_pin(text, folder), name)
    try:
        specifier = SpecifierSet(text) if text[:1] in "<>=~!" else f"=={Version(text)}"
    except (InvalidVersion, InvalidSpecifier):
        fix = "write a version such as 1.2.3, or the address or path of a wheel."
        raise Invalid(f"`{text}` is not a version.", fix) from None
    return Pin(name, str(specifier))
