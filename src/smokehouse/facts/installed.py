"""The facts of packages that are installed, from the files that are really there."""

import csv
import importlib.metadata
import json
import marshal
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from smokehouse.facts.archive import OnDisk
from smokehouse.facts.extract import READER, facts_of
from smokehouse.facts.model import Damaged, Facts, Reading
from smokehouse.files import cache_folder, checksum_of, code_version, write_bytes
from smokehouse.progress import Progress
from smokehouse.verbose import cache_hit


class Found(NamedTuple):
    name: str
    version: str
    facts: Facts | None = None
    trouble: str = ""  # why there are none
    is_plugin: bool = False  # known only where there are none


def state_of(folders: Sequence[Path]) -> str:
    """It changes with any file. The time of the last change of status cannot be set back."""
    stamps = []
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        if not {"__pycache__", ".git"}.intersection(path.parts) and path.is_file():
            status = path.stat()
            stamps.append((str(path), status.st_size, status.st_ctime_ns))
    return checksum_of(stamps)


def _members(distribution: importlib.metadata.Distribution) -> Iterator[OnDisk]:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        raise Damaged("it is installed as editable")
    record = distribution.read_text("RECORD")
    rows = csv.reader(record.splitlines()) if record else _rows_by_top_level(distribution)
    for name, *rest in filter(None, rows):
        path = Path(str(distribution.locate_file(name)))
        if not name.startswith(("../", "/")) and "__pycache__" not in name and path.is_file():
            # As recorded, which shows where one package wrote over another's file.
            yield OnDisk(name, zlib.crc32(",".join(rest).encode()), path)


def _rows_by_top_level(distribution: importlib.metadata.Distribution) -> list[list[str]]:
    """Debian's packages list no files. They name their top-level modules."""
    root = Path(str(distribution.locate_file("")))
    paths = []
    for top in filter(str.isidentifier, (distribution.read_text("top_level.txt") or "").split()):
        paths += [*root.glob(f"{top}.*"), *root.glob(f"{top}/**/*")]
    if not paths:
        raise Damaged("it has no list of its files")
    return [[str(path.relative_to(root))] for path in sorted(paths)]


def _read(folders: Sequence[Path], reading_of: Callable[[str], Reading]) -> list[Found]:
    found: dict[str, Found] = {}
    plugins = reading_of("").plugin_groups
    for distribution in importlib.metadata.distributions(path=list(map(str, folders))):
        name = canonicalize_name(distribution.name or "")
        if not name or name in found:  # An earlier folder hides it.
            continue
        try:
            members, requires = list(_members(distribution)), distribution.requires or []
            facts = facts_of(name, reading_of(name), members, requires, verified=False)
            found[name] = Found(name=name, version=distribution.version, facts=facts)
        except (Damaged, OSError, ValueError) as error:
            is_plugin = any(each.group.startswith(plugins) for each in distribution.entry_points)
            found[name] = Found(name, distribution.version, None, str(error), is_plugin)
    return sorted(found.values(), key=lambda each: each.name)


def read_installed(
    state: str,
    folders: Callable[[], Sequence[Path]],
    reading_of: Callable[[str], Reading],
    progress: Progress,
) -> list[Found]:
    """`folders` is called only if the facts of this `state` are not kept."""
    key = checksum_of(state, reading_of("vllm"), code_version("engines/vllm/layout.toml"))
    entry = cache_folder() / "facts" / code_version(*READER)[:12] / f"{key}.facts"
    if entry.exists():
        cache_hit("the facts of the installed packages")
        return [
            Found(name, version, facts and Facts.from_bytes(facts), *rest)
            for name, version, facts, *rest in marshal.loads(entry.read_bytes())
        ]
    at_hand = folders()
    with progress.step("Reading the installed packages"):
        packages = _read(at_hand, reading_of)
    rows = [(p.name, p.version, p.facts and p.facts.to_bytes(), *p[3:]) for p in packages]
    write_bytes(entry, marshal.dumps(rows))
    return packages
