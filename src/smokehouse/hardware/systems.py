"""Profiles of the system under a stack."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache

from pydantic import Field

from smokehouse.files import own_table
from smokehouse.stored import Frozen

_SYSTEMS = own_table("hardware/systems.toml")
EVERYWHERE = frozenset(_SYSTEMS["everywhere"])
COMMON_LIBRARIES = frozenset(_SYSTEMS["libraries"])
DRIVER_LIBRARIES = frozenset(_SYSTEMS["driver"])


PROGRAMS = ("sh", "pip", "nvcc", "g++", *_SYSTEMS["must-bring"]["g++"])


class Base(Frozen):
    """What was read from a base image's files."""

    distribution: str  # as /etc/os-release has it, such as debian
    release: str
    glibc: str = Field(pattern=r"^2\.\d+$")
    glibcxx: str | None = None
    pythons: tuple[str, ...]  # those that have their headers, venv and ensurepip
    programs: tuple[str, ...]  # those of PROGRAMS that are on its PATH
    certificates: str | None = None  # the file of the authorities that it trusts
    libraries: tuple[str, ...]

    @property
    def takes_apt(self) -> bool:
        oldest = _SYSTEMS["takes-apt"].get(self.distribution)
        is_known = oldest and numbers(self.release) >= numbers(oldest)
        return bool(is_known and "apt-get" in self.programs)

    def command_to_install(self, needs: Iterable[str]) -> str | None:
        for manager in self.programs:
            packages = [_SYSTEMS["must-bring"].get(need, {}).get(manager) for need in needs]
            if all(packages):
                return f"{manager} install {' '.join(packages)}"
        return None


@dataclass(frozen=True)
class System:
    glibc: str | None = None
    glibcxx: str | None = None
    libraries: frozenset[str] = frozenset()  # beyond those that are everywhere
    is_complete: bool = False  # whether what is not listed, nvcc among it, is known to be absent
    compilers: frozenset[str] | None = None  # where they were looked for; Python.h counts as one
    base: Base | None = None
    compat: str | None = None  # the version of the forward-compatible libraries that it ships
    toolkit: str | None = None  # the CUDA release of the nvcc that it ships beside the wheels
    nvcc: str | None = None  # the CUDA release of one that was found on its path


@cache
def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def release_of(base: str) -> str | None:
    """The Debian release that an image's name gives."""
    return next((release for release in _SYSTEMS["releases"] if release in base), None)


def glibc_of(base: str) -> str:
    """For resolving. A guess is safe there, since the audit does not rely on it."""
    return str(_SYSTEMS["releases"][release_of(base) or _SYSTEMS["assumed"]]["glibc"])


def first_snapshot(name: str, base: Base | None) -> date:
    """Before the day after its release, Debian's snapshots hold an unfinished one."""
    for release, row in _SYSTEMS["releases"].items():
        is_read = base and (base.distribution, base.release) == ("debian", row["number"])
        if is_read or (not base and release == release_of(name)):
            released: date = row["released"]
            return released + timedelta(days=1)
    return date.min


def python_of(base: str) -> str | None:
    """Known only of Docker's own Python images, whose tags say it."""
    found = re.search(r"(?:^|/)python:(\d+\.\d+)", base)
    return found[1] if found else None


def why_unbuildable(base: str, python: str) -> str | None:
    """By its name. A base that could not be read is taken for a Debian that has the Python."""
    name_and_tag = base.partition("@")[0].rpartition("/")[2]
    if other := re.search(_SYSTEMS["other-distributions"], name_and_tag):
        return f"is {other[0]}"
    if old := re.search(_SYSTEMS["too-old"], name_and_tag):
        return f"is Debian {old[0]}, whose apt cannot find the snapshot that the build needs"
    if re.fullmatch(r"(docker\.io/)?(library/)?debian(:.*)?", base.partition("@")[0]):
        return "has no Python"
    if (has := python_of(base)) not in (None, python):
        return f"has Python {has}, and the stack is locked for {python}"
    return None


def is_official(base: str) -> bool:
    """Whether it is named as one of Docker's slim Python images, which our table describes."""
    return bool(release_of(base) and re.search(r"(^|/)python:[\d.]+-slim-", base))


def profile_of_base(base: Base, apt: Iterable[str], is_customised: bool) -> System:
    libraries, glibcxx, brought = frozenset(base.libraries), base.glibcxx, []
    if base.takes_apt:
        brought = [_SYSTEMS["apt"].get(package.partition("=")[0]) for package in apt]
        libraries = libraries.union(_SYSTEMS["with-the-compiler"], *filter(None, brought))
    is_complete = None not in brought and not is_customised
    return System(base.glibc, glibcxx, libraries, is_complete, base=base)


def profile_of(base: str, apt: Iterable[str], is_customised: bool) -> System:
    """Of a base that was not read."""
    release = release_of(base)
    versions = _SYSTEMS["releases"].get(release, {})
    brought = [_SYSTEMS["apt"].get(package.partition("=")[0]) for package in apt]
    return System(
        versions.get("glibc"),
        versions.get("glibcxx"),
        COMMON_LIBRARIES.union(*filter(None, brought)),
        is_complete=is_official(base) and None not in brought and not is_customised,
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
