"""Profiles of the system under a stack."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from smokehouse.hardware import table

_SYSTEMS = table("systems")
EVERYWHERE = frozenset(_SYSTEMS["everywhere"])
COMMON_LIBRARIES = frozenset(_SYSTEMS["libraries"])
DRIVER_LIBRARIES = frozenset(_SYSTEMS["driver"])


@dataclass(frozen=True)
class System:
    glibc: str | None = None
    glibcxx: str | None = None
    libraries: frozenset[str] = frozenset()  # beyond those that are everywhere
    is_complete: bool = False  # whether what is not listed, nvcc among it, is known to be absent
    compilers: frozenset[str] | None = None  # where they were looked for; Python.h counts as one


@cache
def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def release_of(base: str) -> str | None:
    """The Debian release that an image's name gives."""
    return next((release for release in _SYSTEMS["releases"] if release in base), None)


def glibc_of(base: str) -> str:
    """For resolving. A guess is safe there, since the audit does not rely on it."""
    return str(_SYSTEMS["releases"][release_of(base) or _SYSTEMS["assumed"]]["glibc"])


def python_of(base: str) -> str | None:
    """Known only of Docker's own Python images, whose tags say it."""
    found = re.search(r"(?:^|/)python:(\d+\.\d+)", base)
    return found[1] if found else None


def why_unbuildable(base: str, python: str) -> str | None:
    """What a base's name shows to be wrong with it. The system stage needs Debian and Python."""
    name_and_tag = base.partition("@")[0].rpartition("/")[2]
    if other := re.search(_SYSTEMS["other-distributions"], name_and_tag):
        return f"is {other[0]}, and the build needs Debian 12 or later"
    if old := re.search(_SYSTEMS["too-old"], name_and_tag):
        return f"is Debian {old[0]}, whose apt cannot find the snapshot that the build needs"
    if re.fullmatch(r"(docker\.io/)?(library/)?debian(:.*)?", base.partition("@")[0]):
        return "has no Python"
    if (has := python_of(base)) not in (None, python):
        return f"has Python {has}, and the stack is locked for {python}"
    return None


def profile_of(base: str, apt: Iterable[str], is_customised: bool) -> System:
    release = release_of(base)
    versions = _SYSTEMS["releases"].get(release, {})
    brought = [_SYSTEMS["apt"].get(package.partition("=")[0]) for package in apt]
    is_official = bool(release and re.search(r"(^|/)python:[\d.]+-slim-", base))
    return System(
        versions.get("glibc"),
        versions.get("glibcxx"),
        COMMON_LIBRARIES.union(*filter(None, brought)),
        is_complete=is_official and None not in brought and not is_customised,
    )


def usual_glibcxx(glibc: str) -> str | None:
    found = _SYSTEMS["usual-glibcxx"].get(glibc)
    return str(found) if found else None


def apt_package_with(library: str) -> str | None:
    for pattern, package in _SYSTEMS["known-as"].items():
        if re.fullmatch(pattern, library):
            return str(package)
    packages = [name for name, libraries in _SYSTEMS["apt"].items() if library in libraries]
    return min(
        packages,
        key=lambda name: (len(_SYSTEMS["apt"][name]), not name[-1].isdigit()),
        default=None,
    )
