"""Poetry's tables in pyproject.toml, and its lock. Poetry's own library reads their versions."""

from collections.abc import Iterator, Mapping
from typing import Any

from smokehouse.adhoc.pasted.entries import at_address, read_entry
from smokehouse.adhoc.pasted.mention import Mention, exactly, package_name
from smokehouse.adhoc.pasted.source import Source
from smokehouse.matrix.pins import PYTHONS, marker_holds

_PLACES = ("git", "url", "path", "file")


def pythons_of(constraint: str) -> list[str]:
    from poetry.core.constraints.version import parse_constraint

    allowed = parse_constraint(constraint)
    return [python for python in PYTHONS if allowed.allows_any(parse_constraint(f"{python}.*"))]


def dependencies_of(name: str, written: Any, line: int, source: Source) -> Iterator[Mention]:
    """One entry of a table of them, which may have a version for each marker."""
    from poetry.core.factory import Factory

    for each in written if isinstance(written, list) else [written]:
        table = each if isinstance(each, dict) else {"version": each}
        if place := next((table[key] for key in _PLACES if key in table), None):
            yield at_address(name, place, line, source)
        else:
            dependency = Factory.create_dependency(name, {"version": "*", **table})
            requirement = dependency.to_pep_508(with_extras=False)
            if " || " in requirement:
                raise ValueError(f"{name} has several ranges, which pip cannot be given")
            yield from read_entry(requirement, line, source).mentions


def locked_package(package: Mapping[str, Any], line: int, source: Source) -> Mention:
    place = package.get("source", {})
    if place.get("type") in ("git", "directory", "file", "url"):
        return at_address(package["name"], place["url"], line, source)
    return exactly(line, package["name"], package["version"])


def is_installed(
    package: Mapping[str, Any], lock: Mapping[str, Any], python: str, arch: str
) -> bool:
    """In the main group, with all extras. Before its format 2.1, only a package's users tell."""
    if "main" not in package.get("groups", [package.get("category", "main")]):
        return False
    markers = package.get("markers")
    if isinstance(markers, dict):
        markers = markers.get("main", "")
    conditions = [markers or ""] if "groups" in package else list(_conditions(package, lock))
    return not conditions or any(
        marker_holds(each, python, arch, extra)
        for each in conditions
        for extra in ("", *lock.get("extras", ()))
    )


def _conditions(package: Mapping[str, Any], lock: Mapping[str, Any]) -> Iterator[str]:
    name = package_name(package["name"])
    for user in lock["package"]:
        for needed, written in user.get("dependencies", {}).items():
            for each in written if isinstance(written, list) else [written]:
                if package_name(needed) == name:
                    marker = each.get("markers", "") if isinstance(each, dict) else ""
                    yield "" if "extra" in marker else marker
