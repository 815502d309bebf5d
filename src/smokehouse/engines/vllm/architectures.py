"""Which releases of vLLM know a model's architecture, read from their own tables."""

import bisect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from smokehouse.engines.vllm.layout import LAYOUT
from smokehouse.facts.archive import members_in
from smokehouse.facts.gather import read_with
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.wheel import Wheel

# The table of those that it has dropped gives each a version, and no tuple.
_ENTRY = re.compile(r'"(\w+)":\s*\(')


def architectures_in(wheel: Wheel, catalog: Catalog) -> set[str]:
    def read(file: Any, _: bool) -> set[str]:
        tables = (m for m in members_in(file, wheel.size) if m.name in LAYOUT["models"]["tables"])
        return {name for table in tables for name in _ENTRY.findall(table.text())}

    return read_with(read, wheel, catalog)


def span_that_knows(
    wanted: Collection[str], releases: Sequence[str], known_to: Callable[[str], set[str]]
) -> tuple[str, str] | None:
    """The oldest and the newest. `releases` has the oldest first. None is known to come back."""

    def knows(release: str) -> bool:
        return not known_to(release).isdisjoint(wanted)

    if not (newest := next(filter(knows, reversed(releases)), None)):
        return None
    return releases[
        bisect.bisect_left(releases, True, hi=releases.index(newest), key=knows)
    ], newest
