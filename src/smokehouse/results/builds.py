"""The record of one build."""

import os
from datetime import date

from pydantic import AwareDatetime, Field

from smokehouse.matrix.stack import Stack
from smokehouse.oci.layer import Layer
from smokehouse.results import now, results_folder, unique_name
from smokehouse.results.cells import Check
from smokehouse.results.signatures import is_trusted, sign_result
from smokehouse.stored import Frozen, Stored
from smokehouse.wheels.wheel import Wheel

IMAGE_REVISION = 3  # It goes up when a release of Smokehouse makes other images of the same lock.


class Audited(Frozen):
    """One target's audit, kept for machines that cannot read a wheel that was built here."""

    asked: str
    backend: str | None = None
    oldest_driver: str | None = None
    wheels_verified: bool = False  # whether it read wheels whose hashes were checked
    checks: tuple[Check, ...]


class Baked(Layer):
    """One target's layer of compiled kernels."""

    inputs: str  # a checksum of all that shaped it
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    flashinfer: tuple[str, ...]  # the modules
    triton: int  # how many entries of its cache
    unfinished: tuple[str, ...] = ()  # each start that the virtual card could not see through


class Build(Stored):
    stack: str
    digest: str
    config_digest: str
    size: int
    inputs: str
    lock: str
    base: str
    apt_snapshot: date | None = None  # None when a mirror gave the packages of its own day
    overrides: dict[str, str]
    os_packages: dict[str, str]
    os_release: str | None = None  # such as 13
    os_sources: dict[str, str] | None = None  # of each package that has one of another name
    os_purls: dict[str, str] | None = None  # of RPM packages, as Syft gives them
    licenses: dict[str, list[str]] | None = None  # by kind and name, such as pypi/vllm
    python: str | None = None  # the version of a base's Python that no package manager knows
    built_by: dict[str, str] | None = None  # the workflow and its run, or the machine
    context: str | None = None  # a checksum of images/<stack>
    image_revision: int = 1
    audits: dict[str, Audited] = Field(default_factory=dict)
    builder: str = "dockerfile"
    built: Wheel | None = None  # what the lock's source gave
    baked: dict[str, Baked] | None = None  # by target
    repository: str | None = None  # where it was pushed
    pushed_bytes: int | None = None  # what the registry lacked
    seconds: float
    time: AwareDatetime = Field(default_factory=now)

    @property
    def digests(self) -> set[str]:
        return {self.digest, self.config_digest}


def save_build(stack: Stack, build: Build) -> None:
    path = results_folder(stack) / unique_name("build", build.time)
    build.write(path)
    sign_result(stack.sign, path)


def builds_of(stack: Stack) -> list[Build]:
    """The newest first. With `sign` set, only those that are signed."""
    paths = sorted(results_folder(stack).glob("build-*.json"), key=os.path.getmtime)
    trusted = (path for path in paths if is_trusted(stack.sign, path))
    builds = [Build.read(path, "delete the file.") for path in trusted]
    return sorted((b for b in builds if b.stack == stack.name), key=lambda build: build.time)[::-1]
