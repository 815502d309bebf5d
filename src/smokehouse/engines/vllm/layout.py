"""layout.toml, read once: the names that vLLM's releases give to each role."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from packaging.version import Version

from smokehouse.files import own_table

Kind = Literal["modules", "backends", "libraries", "ops"]
Names = dict[str, tuple[str, ...]]  # by role

LAYOUT = own_table("engines/vllm/layout.toml")


@dataclass(frozen=True)
class Release:
    version: Version
    names: dict[Kind, Names]  # those that are new in it


def _release(entry: dict[str, Any]) -> Release:
    names: dict[Kind, Names] = {}
    for kind in get_args(Kind):
        names[kind] = {}
        for role, written in entry.get(kind, {}).items():
            names[kind][role] = (written,) if isinstance(written, str) else tuple(written)
    return Release(Version(entry["from"]), names)


RELEASES = sorted(map(_release, LAYOUT["release"]), key=lambda release: release.version)


def names_in(releases: list[Release], kind: Kind) -> Names:
    """Each role's names in these releases, the newest first."""
    names: Names = {}
    for release in releases:
        for role, own in release.names[kind].items():
            names[role] = (*own, *names.get(role, ()))
    return names


MODULES = names_in(RELEASES, "modules")
BACKEND_MODULES = names_in(RELEASES, "backends")
LIBRARIES = names_in(RELEASES, "libraries")
OPS = names_in(RELEASES, "ops")


def roles(purpose: Literal["loaded", "required"], is_gpu: bool) -> list[str]:
    by_device = LAYOUT["roles"][purpose]
    return [*by_device["any"], *by_device["gpu" if is_gpu else "cpu"]]


def name_in_version(version: str, kind: Kind, role: str, since: str = "0") -> str:
    """For rendering, which sees a lock and no wheel. A version before `since` is taken as that."""
    reached = max(Version(Version(version).base_version), Version(since))
    earlier = [release for release in RELEASES if release.version <= reached]
    if names := names_in(earlier, kind).get(role):
        return names[0]
    return names_in(RELEASES, kind)[role][-1]
