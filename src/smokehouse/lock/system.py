"""Lock what lies under the wheels: the base, and what conda-forge adds to it."""

import re
from collections.abc import Mapping

from smokehouse.errors import BadInput, Unavailable
from smokehouse.hardware import compat, cuda
from smokehouse.hardware.systems import Base, is_official, release_of, why_unbuildable
from smokehouse.lock.base import read_base
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.resolve import KNOWN
from smokehouse.matrix.stack import Stack
from smokehouse.oci.registry import Repository
from smokehouse.reference import parse_reference
from smokehouse.wheels import conda
from smokehouse.wheels.wheel import CondaPackage

_ON_DOCKER_HUB = re.compile(r"(docker\.io/)?(library/)?python:")


def base_by_digest(stack: Stack) -> str:
    reference = parse_reference(stack.base)
    if reference.digest:
        return stack.base
    try:
        return f"{stack.base}@{Repository(reference).digest_of(reference.tag or 'latest')}"
    except Unavailable as error:
        fix = f"{error.fix} A base that is written with its digest needs no registry."
        raise Unavailable(error.message, fix, stack.where("base")) from None


def is_known_by_name(stack: Stack) -> bool:
    """Whether the audit can do without reading the base."""
    return bool(release_of(stack.base)) and not why_unbuildable(stack.base, stack.python)


def facts_of_base(stack: Stack, by_digest: str, old: Lock | None) -> Base | None:
    """None for one that is written with its digest, and is Docker's own or is out of reach."""
    if old and old.base == by_digest and (old.system or is_known_by_name(stack)):
        return old.system
    if not stack.can_be_built:
        return None
    if by_digest != stack.base:
        return read_base(stack, by_digest)
    if _ON_DOCKER_HUB.match(stack.base) and is_official(stack.base):
        return None
    try:
        return read_base(stack, by_digest)
    except Unavailable:
        return None  # `lock` says so, and the audit goes by the name.


def python_for(stack: Stack, base: Base | None, held: Lock | None) -> list[CondaPackage]:
    if not base or stack.python in base.pythons:
        return []
    if held and (held.python, held.system) == (stack.python, base):
        return held.conda_part("python")
    return conda.solve("python", [f"python {stack.python}.* *_cp*"], base.glibc)


def compat_for(stack: Stack, glibc: str, held: Lock | None) -> list[CondaPackage]:
    if not (stack.compat and stack.can_be_built):
        return []
    if held and held.compat:
        return held.conda_part("compat")
    name, version = KNOWN["conda"]["compat"], compat.version_for(stack.drivers.values())
    found = conda.solve("compat", [f"{name} =={version}"], glibc)
    return [package for package in found if package.name == name]


def toolkit_for(
    stack: Stack, versions: Mapping[str, str], glibc: str, held: Lock | None
) -> list[CondaPackage]:
    if not (stack.toolkit and stack.can_be_built) or cuda.NVCC in versions:
        return []
    if not (release := cuda.runtime_release(versions)):
        message = f"`toolkit` matches the CUDA runtime of the wheels, and {stack.name} has none."
        raise BadInput(message, "remove it, or pin a torch for CUDA.", stack.where("toolkit"))
    if held and held.toolkit == release:
        return held.conda_part("toolkit")
    return solve_toolkit(release, glibc)


def solve_toolkit(release: str, glibc: str) -> list[CondaPackage]:
    names = KNOWN["conda"]["toolkit"]
    found = conda.solve("toolkit", [f"{name} {release}.*" for name in names], glibc)
    return [package for package in found if package.name in names]
