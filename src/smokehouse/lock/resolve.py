"""From what is wanted to one exact wheel for each package."""

from collections.abc import Set
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from packaging import tags
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

from smokehouse.errors import Broken
from smokehouse.files import own_table
from smokehouse.lock.uv import ResolverInput, ask_uv
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.parallel import in_threads
from smokehouse.wheels.index import Catalog, local_path
from smokehouse.wheels.session import PARALLEL, unreachable
from smokehouse.wheels.store import measure
from smokehouse.wheels.wheel import Wheel

KNOWN = own_table("lock/known.toml")
INSTALLERS = {arch: Wheel(**fields) for arch, fields in KNOWN["installer"].items()}
NEWEST_GLIBC = "2.99"
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def resolve(
    wanted: ResolverInput, stack: Stack, catalog: Catalog, keep: Set[str] = frozenset()
) -> tuple[Wheel, ...]:
    """Among the wheels of one version, one whose sha256 is in `keep` wins over a better fit."""
    ranks = tag_ranks(wanted.python, wanted.arch, wanted.glibc)
    overrides = tuple(_on_its_index(pin, ranks, stack, catalog) for pin in wanted.overrides)
    wanted = replace(wanted, overrides=overrides)
    packages = ask_uv(wanted, catalog)
    while (amended := _amend(wanted, packages, stack)) != wanted:
        wanted = amended
        packages = ask_uv(wanted, catalog)
    wheels = in_threads(
        lambda package: _best_wheel(package, ranks, keep, stack, catalog), packages, PARALLEL
    )
    return tuple(sorted(wheels, key=lambda wheel: wheel.name))


def _on_its_index(override: Pin, ranks: dict[tags.Tag, int], stack: Stack, catalog: Catalog) -> Pin:
    """uv forgets a package's index when it is overridden, so the override names the very file."""
    index = stack.index_of(override.name)
    if not index or override.file:
        return override
    fitting = [offer for offer in catalog.on_indexes(override.name) if rank_of(offer.file, ranks)]
    allowed = set(SpecifierSet(override.specifier).filter(offer.version for offer in fitting))
    if not allowed:
        message = f"the index {index} has no wheel of {override} for this Python."
        raise Broken(message, "correct the override.", stack.where("overrides"))
    newest = (offer for offer in fitting if offer.version == max(allowed))
    return replace(override, url=max(newest, key=lambda offer: rank_of(offer.file, ranks)).url)


def _amend(wanted: ResolverInput, packages: list[dict[str, Any]], stack: Stack) -> ResolverInput:
    """Add what is used but not declared, and refuse a CPU build that a folder slipped in."""
    versions = {package["name"]: package.get("version", "") for package in packages}
    present = {*versions, *wanted.omit, *(pin.name for pin in wanted.requirements)}
    needed = {need for name in versions for need in KNOWN["undeclared"].get(name, [])} - present
    strays = []
    for name, version in versions.items():
        was_asked_for = stack.index_of(name) or "+cpu" in str(stack.pin(name))
        if stack.is_gpu and version.endswith("+cpu") and not was_asked_for:
            strays.append(f"{name}!={version}")
    return replace(
        wanted,
        requirements=(*wanted.requirements, *map(Pin, sorted(needed))),
        constraints=tuple(dict.fromkeys((*wanted.constraints, *strays))),
    )


@cache
def tag_ranks(version: str, arch: str, glibc: str = NEWEST_GLIBC) -> dict[tags.Tag, int]:
    """Higher is better, in the order that an installer on the target would use."""
    platforms = []
    for minor in range(int(glibc.split(".")[1]), 4, -1):
        platforms += [f"manylinux_2_{minor}", *filter(None, [_OLD_NAMES.get(minor)])]
    platforms = [f"{platform}_{arch}" for platform in (*platforms, "linux")]
    python = tuple(map(int, version.split(".")))
    interpreter = "cp" + version.replace(".", "")
    ordered = [
        *tags.cpython_tags(python, [interpreter], platforms),
        *tags.compatible_tags(python, interpreter, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(reversed(ordered), start=1)}


def rank_of(file: str, ranks: dict[tags.Tag, int]) -> int:
    return max(ranks.get(tag, 0) for tag in _tags_of(file))


@cache
def _tags_of(file: str) -> frozenset[tags.Tag]:
    return parse_wheel_filename(file)[3]


def _file_name(entry: dict[str, Any]) -> str:
    return str(entry.get("name") or unquote(urlsplit(entry["url"]).path.rpartition("/")[2]))


def _best_wheel(
    package: dict[str, Any],
    ranks: dict[tags.Tag, int],
    keep: Set[str],
    stack: Stack,
    catalog: Catalog,
) -> Wheel:
    entries = [package["archive"]] if "archive" in package else package.get("wheels", [])
    by_file = {_file_name(entry): entry for entry in entries}
    fitting = [file for file in by_file if file.endswith(".whl") and rank_of(file, ranks)]
    if not fitting:
        message = f"{package['name']} has no wheel for Python {stack.python} on {stack.arch} Linux."
        fix = "pin a wheel that was built for it, or change `python`."
        raise Broken(message, fix, stack.where(package["name"]))
    kept = [file for file in fitting if by_file[file].get("hashes", {}).get("sha256") in keep]
    file = max(
        kept or fitting,
        key=lambda name: (rank_of(name, ranks), parse_wheel_filename(name)[2], name),
    )
    entry = by_file[file]
    sha256, size = entry.get("hashes", {}).get("sha256"), entry.get("size")
    if "archive" in package or local_path(entry["url"]):
        sha256 = None  # uv's cache may remember an earlier file of that name.
    return wheel_at(entry["url"], file, sha256, size, catalog)


def wheel_at(url: str, file: str, sha256: str | None, size: int | None, catalog: Catalog) -> Wheel:
    """What its index does not say of it is asked of the server, or else measured."""
    catalog.resolved[file] = url
    if sha256 and not size and not local_path(url):
        size = _advertised_size(url, catalog)
    if not (sha256 and size):
        sha256, size = measure(url, file, catalog)
    name, version, *_ = parse_wheel_filename(file)
    return Wheel(name=name, version=str(version), file=file, sha256=sha256, size=size)


def _advertised_size(url: str, catalog: Catalog) -> int:
    try:
        plain = {"Accept-Encoding": "identity"}
        response = catalog.session.head(url, allow_redirects=True, headers=plain)
    except requests.RequestException as error:
        raise unreachable(f"ask the size of {url}", error) from None
    return int(response.headers.get("Content-Length", 0)) if response.ok else 0
