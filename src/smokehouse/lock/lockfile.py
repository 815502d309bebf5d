"""The lock, and whether it still answers to its stack."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Discriminator, Field, Tag, field_validator

from smokehouse.errors import BadInput
from smokehouse.files import sha256_of
from smokehouse.hardware import compat
from smokehouse.hardware.cuda import runtime_major, runtime_release
from smokehouse.hardware.systems import Base, numbers
from smokehouse.hardware.targets import X86
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.schema import Model
from smokehouse.matrix.stack import Stack
from smokehouse.reference import parse_reference
from smokehouse.stored import Stored
from smokehouse.wheels.wheel import Commit, CondaPackage, Part, Source, Wheel

MAX_PATCH_BYTES = 2**23


def _kind(entry: Any) -> str:
    if isinstance(entry, dict):
        return str(entry.get("kind", "wheel"))
    return str(getattr(entry, "kind", ""))


Entry = Annotated[
    Annotated[Wheel, Tag("wheel")] | Annotated[Source, Tag("source")], Discriminator(_kind)
]


class Lock(Stored):
    stack: str
    inputs: dict[str, str]  # a checksum for each setting that shaped the lock
    python: str = Field(pattern=r"^3\.\d+$")
    platform: str
    arch: str | None = None  # unless it is x86_64
    as_of: date | None = None
    past_date: dict[str, date] = Field(default_factory=dict)  # upgraded beyond `as_of`
    base: str
    apt_snapshot: date
    installer: Wheel
    packages: tuple[Entry, ...]
    models: dict[str, Commit] | None = None  # of each on the hub, by the name that it has there
    conda: tuple[CondaPackage, ...] | None = None
    system: Base | None = None  # what the base has, if it was read

    @field_validator("base")
    @classmethod
    def _by_digest(cls, base: str) -> str:
        if not parse_reference(base).digest:
            raise ValueError("the base has no digest")
        return base

    @property
    def source(self) -> Source | None:
        return next((entry for entry in self.packages if isinstance(entry, Source)), None)

    @property
    def wheels(self) -> tuple[Wheel, ...]:
        """The packages that need no building."""
        return tuple(entry for entry in self.packages if isinstance(entry, Wheel))

    @property
    def patched(self) -> tuple[Wheel, ...]:
        return tuple(wheel for wheel in self.wheels if wheel.patched)

    def conda_part(self, part: Part) -> list[CondaPackage]:
        return [package for package in self.conda or () if package.part == part]

    @property
    def compat(self) -> str | None:
        """The version of the forward-compatible libraries."""
        return next((package.version for package in self.conda_part("compat")), None)

    def compat_rule(self, claimed_cuda: str | None, folder: str) -> dict[str, Any] | None:
        release = runtime_release(self.versions) or claimed_cuda
        return compat.rule_for(self.compat, release, folder) if self.compat else None

    @property
    def toolkit(self) -> str | None:
        """The CUDA release of the nvcc from conda-forge."""
        versions = (numbers(package.version) for package in self.conda_part("toolkit"))
        return next(("{}.{}".format(*version) for version in versions), None)

    @property
    def takes_apt(self) -> bool:
        return not self.system or self.system.takes_apt

    @property
    def names(self) -> frozenset[str]:
        return frozenset(entry.name for entry in self.packages)

    @property
    def versions(self) -> dict[str, str]:
        return {entry.name: entry.version for entry in self.packages}

    @property
    def vllm_version(self) -> str:
        return vllm.version if (vllm := self.package("vllm")) else ""

    def cuda_major(self, claimed: str | None) -> int:
        """What the stack claims, or else that of the locked runtime. It is 0 with neither."""
        return numbers(claimed)[0] if claimed else runtime_major(self.versions)

    def installed(self, built: Wheel | None) -> tuple[Entry, ...]:
        """The packages, with the wheel that the source gave in its place."""
        return tuple(built if built and e.kind == "source" else e for e in self.packages)

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def source_of(self, model: Model) -> str:
        """Its path, or its name on the hub with its commit."""
        return model.path or f"{model.hub.partition('@')[0]}@{(self.models or {})[model.hub]}"

    def package(self, name: str) -> Entry | None:
        return next((wheel for wheel in self.packages if wheel.name == name), None)


def lock_path(stack: Stack) -> Path:
    return stack.folder / "lock.json"


def _identity(stack: Stack, pin: Pin) -> str:
    if pin.path is None:
        return pin.requirement()
    if not pin.path.is_file():
        fix = "correct the path, which starts from the matrix's folder."
        raise BadInput(f"there is no wheel {pin.path}.", fix, stack.where(pin.name))
    return f"{pin.file} {pin.extras} {pin.marker} {sha256_of(pin.path)}"


class Patch(NamedTuple):
    text: str
    sha256: str
    path: Path


def patches_of(stack: Stack) -> dict[str, Patch]:
    """Those of its source build."""
    return read_patches(stack, stack.source.patches, "source")


def read_patches(stack: Stack, files: Sequence[str], key: str) -> dict[str, Patch]:
    """By a name that sorts in the matrix's order. Git may change line endings, so all are LF."""
    patches = {}
    for number, written in enumerate(files, start=1):
        path = stack.matrix_file.parent / written.replace("\\", "/")
        if not path.is_file() or path.stat().st_size > MAX_PATCH_BYTES:
            message = f"there is no patch {path} of at most {MAX_PATCH_BYTES >> 20} MiB."
            fix = "correct the path, which starts from the matrix's folder."
            raise BadInput(message, fix, stack.where(key))
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise BadInput("the patch is not UTF-8.", "save it as UTF-8.", path) from None
        name = f"{number:03}-" + re.sub(r"[^\w.-]", "-", path.name, flags=re.ASCII)
        patches[name] = Patch(text, hashlib.sha256(text.encode()).hexdigest(), path)
    return patches


def inputs_of(stack: Stack) -> dict[str, str]:
    """Unset settings are left out, so that a setting added in a later release stales no lock."""
    settings: dict[str, Any] = {
        "python": stack.python,
        "base": stack.base,
        "arch": "" if stack.arch == X86 else stack.arch,
        "as-of": "" if stack.as_of == "auto" else str(stack.as_of),
        "pins": sorted(_identity(stack, pin) for pin in stack.pins),
        "overrides": sorted(_identity(stack, pin) for pin in stack.overrides),
        "constraints": sorted(pin.requirement() for pin in stack.constraints),
        "omit": sorted(stack.omit),
        "indexes": sorted((n, sorted(index.packages)) for n, index in stack.indexes.items()),
        "device": "" if stack.is_gpu else "cpu",
        "models": stack.hub_models,
        "compat": stack.compat and [sorted({numbers(d)[0] for d in stack.drivers.values()})],
        "toolkit": stack.toolkit,
        "patches": [
            (package, name, patch.sha256)
            for package, files in sorted(stack.patches.items())
            for name, patch in read_patches(stack, files, "patches").items()
        ],
        "source": [
            *((name, patch.sha256) for name, patch in patches_of(stack).items()),
            *sorted(stack.source.env.items()),
        ],
    }
    return {
        key: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
        for key, value in settings.items()
        if value
    }


def read_lock(stack: Stack) -> Lock | None:
    path = lock_path(stack)
    fix = f"restore it from git, or delete it and run `smokehouse lock {stack.name}`."
    return Lock.read(path, fix) if path.exists() else None


def current_lock(stack: Stack) -> Lock:
    lock, fix = read_lock(stack), f"run `smokehouse lock {stack.name}`."
    if lock is None:
        raise BadInput(f"{stack.name} has no lock.", fix, stack.where())
    inputs = inputs_of(stack)
    changed = [key for key in {**inputs, **lock.inputs} if inputs.get(key) != lock.inputs.get(key)]
    if lock.stack != stack.name:
        changed.append("name")
    if changed:
        message = f"the lock of {stack.name} is older than its {' and '.join(changed)}."
        raise BadInput(message, fix, stack.where(changed[0]))
    return lock
