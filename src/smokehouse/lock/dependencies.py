"""Lock dependencies that have no wheel: an sdist, or a commit.

Only its wheel tells what such a package needs, so it is built now, and that wheel is locked by its
hash like any other. None of its code runs on this machine.
"""

import subprocess
import tarfile
import tomllib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from packaging.version import Version

from smokehouse.errors import Broken, Unavailable, tail
from smokehouse.files import scratch_folder
from smokehouse.lock.explain import without_wheel
from smokehouse.lock.lockfile import Entry, Lock
from smokehouse.lock.resolve import resolve
from smokehouse.lock.uv import ResolverInput, Unresolved, ask_uv
from smokehouse.matrix.pins import PIN_KEYS, GitSource, Invalid, Pin, parse_requirement
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog, Offer
from smokehouse.wheels.store import fetch, measure, stored_path
from smokehouse.wheels.wheel import SDIST_SUFFIX, Origin, Sdist, Wheel

_WITHOUT_A_TABLE = ["setuptools>=40.8.0", "wheel"]  # what pip assumes
_USE_A_WHEEL = "list a wheel of it under `packages`, or leave it out with `omit`."


@dataclass(frozen=True)
class Job:
    """One package's source, and where it is built."""

    name: str
    origin: Origin
    stack: Stack
    lock: Lock
    catalog: Catalog

    def unpack(self, folder: Path) -> Path:
        """Returns the folder that has its pyproject.toml or setup.py."""
        if self.origin.sdist:
            return _unpack(fetch(self.origin.sdist, self.catalog), folder)
        pin = self.stack.pin(self.name)
        assert pin, "a lock is older than its pins"
        assert pin.git
        return _check_out(pin.git, folder)


class SdistBuilder(Protocol):
    """What runs a package's build backend, in a container."""

    def requirements(self, job: Job) -> list[str]:
        """What the backend asks for, beyond pyproject.toml."""

    def build(self, job: Job) -> Wheel:
        """Leaves the wheel in the store."""

    def restore(self, wheel: Wheel, stack: Stack, lock: Lock, catalog: Catalog) -> None:
        """Bring a wheel that was built earlier into the store."""


def _unpack(sdist: Path, folder: Path) -> Path:
    try:
        with tarfile.open(sdist, "r:gz") as archive:
            archive.extractall(folder, filter="data")
        (top,) = (path for path in folder.iterdir() if path.is_dir())
    except (tarfile.TarError, EOFError, zlib.error, ValueError) as error:
        raise Broken(f"{sdist.name} is not a sound sdist: {error}.", _USE_A_WHEEL) from None
    return top.rename(folder / "sdist")  # Its own name is anybody's text.


def _check_out(source: GitSource, folder: Path) -> Path:
    """With its history, from which many packages take their version."""
    for arguments in (
        ["clone", "--no-checkout", "--", source.address, folder],
        ["-C", folder, "fetch", "origin", source.commit],
        ["-C", folder, "checkout", "--detach", source.commit],
        ["-C", folder, "submodule", "update", "--init", "--recursive"],
    ):
        command = ["git", "-c", "core.autocrlf=false", *map(str, arguments)]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except FileNotFoundError:
            raise Unavailable(f"{source} needs git.", "install it.") from None
        except subprocess.CalledProcessError as error:
            message = f"git cannot get {source}:\n{tail(error.stderr.decode(errors='replace'), 5)}"
            raise Unavailable(message, "check the address, the commit and git's login.") from None
    return folder / source.subdirectory


def _declared_requirements(job: Job) -> list[str]:
    with scratch_folder() as work:
        project = job.unpack(work / "source") / "pyproject.toml"
        text = project.read_text("utf-8-sig", "replace") if project.is_file() else ""
    try:
        return list(tomllib.loads(text).get("build-system", {}).get("requires", _WITHOUT_A_TABLE))
    except tomllib.TOMLDecodeError as error:
        raise Broken(f"the pyproject.toml of {job.name}: {error}.", _USE_A_WHEEL) from None


@dataclass(frozen=True)
class DependencyBuilder:
    stack: Stack
    draft: Lock  # the new lock's system
    catalog: Catalog
    sdist_builder: SdistBuilder

    def resolve(
        self, wanted: ResolverInput, held: Sequence[Entry], is_same_compiler: bool
    ) -> tuple[Wheel, ...]:
        """As `resolve`, building what has no wheel. Of `held`, what still fits is kept."""
        earlier = {entry.name: entry for entry in held if isinstance(entry, Wheel)}
        built: dict[str, Wheel] = {}
        waiting = {p.name: Origin(commit=p.git.commit) for p in wanted.requirements if p.git}
        while True:
            for name, origin in waiting.items():
                built[name] = self._wheel(name, origin, wanted, earlier.get(name), is_same_compiler)
                wanted = _with_wheel(wanted, built[name])
            try:
                wheels = resolve(wanted, self.stack, self.catalog, {each.sha256 for each in held})
            except Unresolved as failure:
                waiting = self._sdists(wanted, failure, set(built))
            else:
                return tuple(built.get(wheel.name, wheel) for wheel in wheels)

    def _only_sdists(self, name: str) -> dict[Version, Offer]:
        """A release with wheels for other systems alone is no sdist's job, and nor is torch."""
        if name in PIN_KEYS.values():
            return {}
        with_wheels = {offer.version for offer in self.catalog.anywhere(name)}
        sdists = self.catalog.anywhere(name, SDIST_SUFFIX)
        return {offer.version: offer for offer in sdists if offer.version not in with_wheels}

    def _sdists(
        self, wanted: ResolverInput, failure: Unresolved, built: set[str]
    ) -> dict[str, Origin]:
        """Those that let the stack resolve. With none, the failure stands."""
        offers: dict[str, dict[Version, Offer]] = {}
        while True:
            lacking = (name for name in without_wheel(failure) if name not in {*offers, *built})
            if not (name := next(filter(self._only_sdists, lacking), None)):
                raise failure
            offers[name] = self._only_sdists(name)
            try:
                packages = ask_uv(replace(wanted, unbuilt=tuple(offers)), self.catalog)
            except Unresolved as later:
                failure = later
            else:
                break
        origins = {}
        for package in (each for each in packages if each["name"] in offers):
            if not (offer := offers[package["name"]].get(Version(package["version"]))):
                raise failure
            origins[package["name"]] = Origin(sdist=self._measured(package["name"], offer))
        if not origins:
            raise failure
        return origins

    def _measured(self, name: str, offer: Offer) -> Sdist:
        sha256, size = measure(offer.url, offer.file, self.catalog)
        if offer.sha256 not in (None, sha256):
            raise Broken(f"{offer.url} is not the file that its index describes.", "find out why.")
        return Sdist(
            name=name, version=str(offer.version), file=offer.file, sha256=sha256, size=size
        )

    def _wheel(
        self,
        name: str,
        origin: Origin,
        wanted: ResolverInput,
        old: Wheel | None,
        is_same_compiler: bool,
    ) -> Wheel:
        was = old and old.built_from
        is_same_source = was and (was.sdist, was.commit) == (origin.sdist, origin.commit)
        if old and is_same_source and is_same_compiler:
            self.sdist_builder.restore(old, self.stack, self.draft, self.catalog)
            return old.model_copy(update={"patched": None})
        locked, offered = was and was.sdist, origin.sdist
        if locked and offered and locked.file == offered.file and not is_same_source:
            fix = f"find out why. If you trust the new file, add --upgrade-package {name}."
            raise Broken(f"{locked.file} now has other bytes than the locked ones.", fix)
        job = Job(name, origin, self.stack, self.draft, self.catalog)
        declared = _declared_requirements(job)
        job = self._with_requirements(job, declared, wanted)
        if more := self.sdist_builder.requirements(job):
            job = self._with_requirements(job, declared + more, wanted)
        return self.sdist_builder.build(job)

    def _with_requirements(self, job: Job, texts: list[str], wanted: ResolverInput) -> Job:
        try:
            pins = tuple(parse_requirement(text, Path()) for text in texts)
            if any(pin.file for pin in pins):
                raise Unresolved("it names a wheel by its address.")
            own = ResolverInput(wanted.python, wanted.glibc, pins, wanted.as_of, arch=wanted.arch)
            build = resolve(own, self.stack, self.catalog)
        except (Invalid, Unresolved) as error:
            said = error.message if isinstance(error, Invalid) else error.output
            message = f"what builds {job.name} cannot be locked:\n{tail(said, 6)}"
            raise Broken(message, _USE_A_WHEEL, self.stack.where(job.name)) from None
        return replace(job, origin=job.origin.model_copy(update={"build": build}))


def _with_wheel(wanted: ResolverInput, wheel: Wheel) -> ResolverInput:
    path = stored_path(wheel)
    pins = [
        replace(pin, git=None, path=path) if pin.git and pin.name == wheel.name else pin
        for pin in wanted.requirements
    ]
    return replace(wanted, requirements=(*pins, Pin(wheel.name, path=path)))
