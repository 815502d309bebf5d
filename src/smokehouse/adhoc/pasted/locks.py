"""Files with a parser of their own: pyproject.toml, and the locks of uv, pip, Poetry and ours."""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any
from urllib.parse import unquote

from packaging.markers import Marker
from packaging.pylock import Package, Pylock, PylockValidationError
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import ValidationError

from smokehouse.adhoc.pasted import poetry
from smokehouse.adhoc.pasted.entries import at_address
from smokehouse.adhoc.pasted.mention import COMPILED, MAX_PINS, Mention, Pasted, exactly, pythons_in
from smokehouse.adhoc.pasted.pyproject import IS_A_PROJECT, Project
from smokehouse.adhoc.pasted.source import Source
from smokehouse.credentials import redact
from smokehouse.errors import BadInput
from smokehouse.hardware.targets import ARM, X86
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.resolve import rank_of, tag_ranks
from smokehouse.matrix.pins import PYTHONS, Pin, linux_with, marker_holds
from smokehouse.matrix.read import read_matrix

Machine = tuple[str, str]  # a Python and a processor
_MACHINES = tuple(product(PYTHONS, (X86, ARM)))
_TOML_LINE = re.compile(r'(?m)^(?:\[\[?[\w."-]+\]\]?\s*$|[\w"-]+ *= *\S|[\]}]).*')
_KINDS_OF_FILE = ("wheels", "sdist", "vcs", "directory", "archive")
_AGAIN = "give the file whole, as its tool wrote it."


@dataclass
class _Locked:
    mention: Mention
    wheels: dict[str, str] = field(default_factory=dict)  # sha256, by file name
    index: str = ""
    is_the_project: bool = False
    machines: set[Machine] = field(default_factory=set)  # those that install it


def read_structured(text: str, source: Source) -> Pasted | None:
    """None for text that is no such file."""
    try:
        if '"apt_snapshot"' in text:
            return _ours(text, source)
        if re.search(r"(?m)^\[metadata\]\n(.+\n)*?(python-versions|content-hash) *=", text):
            return _poetry_lock(_toml(text), _lines_of_names(text), source)
        if re.search(r"(?m)^lock-version *=", text):
            return _pylock(_toml(text), _lines_of_names(text), source)
        if re.search(r"(?m)^\[\[package\]\]", text):
            return _uv_lock(_toml(text), _lines_of_names(text), source)
        if IS_A_PROJECT.search(text):
            return Project(_toml(text), text, source).as_pasted()
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{first['loc']}: {first['msg']}.", _AGAIN, source) from None
    except (ValueError, PylockValidationError, RecursionError) as error:
        raise BadInput(f"the file cannot be read: {error}.", _AGAIN, source) from None
    except (LookupError, TypeError, AttributeError) as error:
        message = f"the file lacks a part, or has a wrong one: {error}."
        raise BadInput(message, _AGAIN, source) from None
    return None


def _toml(text: str) -> dict[str, Any]:
    """Without a fence or talk around it. Each line keeps its number."""
    lines = list(_TOML_LINE.finditer(text))
    start = lines[0].start()
    fence = text.find("\n```", lines[-1].start())
    end = fence if fence >= 0 else max(lines[-1].end(), text.rfind("]") + 1)
    return tomllib.loads("\n" * text.count("\n", 0, start) + text[start:end])


def _lines_of_names(text: str) -> dict[str, int]:
    rows = (re.match(r'name = "(.+)"', line) for line in text.split("\n"))
    return defaultdict(int, {row[1]: number for number, row in enumerate(rows, start=1) if row})


def _own_wheels(lock: Lock, source: Source) -> dict[str, Pin]:
    """By file name. A lock has no paths, but it lies in images/STACK beside its matrix."""
    if not (source.folder and (file := source.folder / "../../matrix.yaml").is_file()):
        return {}
    source.opened.append(file)
    stacks = (stack for stack in read_matrix(file).stacks if stack.name == lock.stack)
    pins = (pin for stack in stacks for pin in (*stack.pins, *stack.overrides))
    return {pin.file: pin for pin in pins if pin.file and (not pin.path or pin.path.is_file())}


def _ours(text: str, source: Source) -> Pasted:
    start = re.search(r'\{\s*"', text)
    fields, _ = json.JSONDecoder().raw_decode(text, start.start() if start else 0)
    lock = Lock.model_validate(fields)
    packages, own_wheels = [], _own_wheels(lock, source)
    for entry in lock.packages:
        unread = "is built from source, so its bytes are unknown" if entry.kind == "source" else ""
        if entry.kind == "wheel" and entry.patched:
            unread = "is patched, which only `smokehouse audit` reads"
        mention = exactly(0, entry.name, entry.version, unread)
        pin = own_wheels.get(entry.file, mention.pin)
        packages.append(replace(mention, pin=pin, hashes=frozenset({entry.sha256})))
    settings = {"python": lock.python, "arch": lock.arch or X86}
    return Pasted(packages, settings=settings, is_listing=True, is_whole=True)


def _poetry_lock(lock: dict[str, Any], lines: dict[str, int], source: Source) -> Pasted:
    entries = []
    for package in lock["package"]:
        mention = poetry.locked_package(package, lines[package["name"]], source)
        wheels = (each for each in package.get("files", ()) if each["file"].endswith(".whl"))
        entry = _Locked(
            mention, {each["file"]: each["hash"].partition("sha256:")[2] for each in wheels}
        )
        entry.machines = {m for m in _MACHINES if poetry.is_installed(package, lock, *m)}
        entries.append(entry)
    return _as_pasted(entries, poetry.pythons_of(lock["metadata"].get("python-versions", "*")))


def _pylock(data: dict[str, Any], lines: dict[str, int], source: Source) -> Pasted:
    # uv also lists a package of which no file fits, though the standard does not allow that.
    fileless = [each for each in data["packages"] if each.keys().isdisjoint(_KINDS_OF_FILE)]
    lock = Pylock.from_dict(data | {"packages": [p for p in data["packages"] if p not in fileless]})
    packages = [*lock.packages, *map(_without_files, fileless)]
    chosen = {"extras": set(lock.extras or ()), "dependency_groups": set(lock.default_groups or ())}
    entries = []
    for package in packages:
        entry = _of_pylock(package, lines[package.name], source)
        for machine in _MACHINES:
            environment: dict[str, Any] = linux_with(*machine) | chosen
            if not package.marker or package.marker.evaluate(environment, "lock_file"):
                entry.machines.add(machine)
        entries.append(entry)
    return _as_pasted(entries, pythons_in(lock.requires_python or SpecifierSet()))


def _without_files(package: dict[str, Any]) -> Package:
    marker = Marker(package["marker"]) if "marker" in package else None
    return Package(name=package["name"], version=Version(package["version"]), marker=marker)


def _of_pylock(package: Package, line: int, source: Source) -> _Locked:
    if place := package.vcs or package.directory or package.archive:
        address = getattr(place, "url", None) or place.path or ""
        mention = at_address(package.name, address, line, source)
        return _Locked(mention, is_the_project=address in ("", "."))
    wheels = {}
    for wheel in package.wheels or ():
        file = wheel.name or _file_of(wheel.url or wheel.path or "")
        wheels[file] = wheel.hashes.get("sha256", "")
    version = package.version or next(iter(wheels), "-").split("-")[1]
    return _Locked(exactly(line, package.name, str(version)), wheels, package.index or "")


def _file_of(address: str) -> str:
    return unquote(re.split(r"[?#]", address)[0].rpartition("/")[2])


def _uv_lock(lock: dict[str, Any], lines: dict[str, int], source: Source) -> Pasted:
    """uv has no reader for a lock without its project."""
    export = "export it: `uv export --format pylock.toml`, with the --extra that you install."
    if lock.get("version") != 1:
        fix = "if it is PDM's, export it as requirements.txt or pylock.toml."
        raise BadInput("this lock is not in uv's format 1.", fix, source)
    if lock.get("conflicts"):
        raise BadInput("the lock holds several environments that conflict.", export, source)
    packages = lock["package"]
    members = lock.get("manifest", {}).get("members", [])
    entries = [_of_uv(package, lines[package["name"]], members, source) for package in packages]
    by_name = defaultdict(list)
    for package, entry in zip(packages, entries, strict=True):
        by_name[package["name"]].append((package, entry))
    # What `uv sync --all-extras` installs, without the groups for development.
    roots = [
        {"name": package["name"], "extra": list(package.get("optional-dependencies", {}))}
        for package, entry in zip(packages, entries, strict=True)
        if entry.is_the_project
    ]
    roots = roots or lock.get("manifest", {}).get("requirements", [])  # those of a script
    for machine in _MACHINES:
        for entry in _installed_on(machine, roots, by_name):
            entry.machines.add(machine)
    return _as_pasted(entries, pythons_in(SpecifierSet(lock.get("requires-python", ""))))


def _of_uv(package: dict[str, Any], line: int, members: list[str], source: Source) -> _Locked:
    name = package["name"]
    kind, address = next(iter(package["source"].items()))
    if kind != "registry":
        is_the_project = name in members or address == "."
        return _Locked(at_address(name, address, line, source), is_the_project=is_the_project)
    wheels = {}
    for wheel in package.get("wheels", []):
        file = _file_of(wheel.get("url") or wheel.get("path") or wheel["filename"])
        wheels[file] = wheel.get("hash", "").partition("sha256:")[2]
    return _Locked(exactly(line, name, package["version"]), wheels, address)


def _installed_on(
    machine: Machine, roots: list[Any], by_name: dict[str, list[tuple[dict[str, Any], _Locked]]]
) -> Iterator[_Locked]:
    waiting, seen = list(roots), set()
    while waiting:
        edge = waiting.pop()
        if not marker_holds(edge.get("marker", ""), *machine):
            continue
        for package, entry in by_name[edge["name"]]:
            # An edge names a version and a source only where the lock has several.
            if any(edge[key] != package.get(key) for key in ("version", "source") if key in edge):
                continue
            yield entry
            extras = package.get("optional-dependencies", {})
            needs = {"": package.get("dependencies", []), **extras}
            for extra in ("", *edge.get("extra", edge.get("extras", []))):
                if (id(entry), extra) not in seen:
                    seen.add((id(entry), extra))
                    waiting += needs.get(extra, [])


def _as_pasted(entries: list[_Locked], pythons: list[str]) -> Pasted:
    packages, passed_over, indexes = [], [], []
    for entry in entries:
        if not entry.machines or (entry.is_the_project and entry.mention.name not in COMPILED):
            passed_over.append(entry.mention)
            continue
        hashes = frozenset(filter(None, entry.wheels.values()))
        pin = replace(entry.mention.pin, marker=_marker_for(entry.machines))
        packages.append(replace(entry.mention, pin=pin, hashes=hashes))
        if entry.wheels and entry.index and not hashes:  # With a hash, any index will do.
            indexes.append(redact(entry.index))
    if not 0 < len(packages) <= MAX_PINS:
        raise ValueError(f"it installs {len(packages)} packages on Linux, and not 1 to {MAX_PINS}")
    allowed = [m for m in _MACHINES if m[0] in pythons]
    fitting = _best_served(allowed or _MACHINES, entries)
    return Pasted(
        packages,
        passed_over=passed_over,
        indexes=list(dict.fromkeys(indexes)),
        settings={} if any(arch == X86 for _, arch in fitting) else {"arch": ARM},
        pythons=list(dict.fromkeys(python for python, _ in fitting)),
        is_listing=True,
        is_whole=True,
    )


def _marker_for(machines: set[Machine]) -> str:
    if len(machines) == len(_MACHINES):
        return ""
    clauses = (
        f"python_version == '{p}' and platform_machine == '{a}'" for p, a in sorted(machines)
    )
    return " or ".join(clauses)


def _best_served(machines: Iterable[Machine], entries: list[_Locked]) -> list[Machine]:
    """Those on which the fewest packages lack a wheel: pip locks for one machine alone."""
    lacking = {}
    for machine in machines:
        ranks = tag_ranks(*machine)
        installed = (entry for entry in entries if machine in entry.machines and entry.wheels)
        lacking[machine] = sum(not any(rank_of(f, ranks) for f in e.wheels) for e in installed)
    return [machine for machine in lacking if lacking[machine] == min(lacking.values())]
