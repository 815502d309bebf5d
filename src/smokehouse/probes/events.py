"""The notes that witness.py has left of a probe and its server, as part of an observation."""

from __future__ import annotations

import json
import linecache
from dataclasses import replace
from pathlib import Path
from typing import Any

from smokehouse.portable.paths import in_wheel
from smokehouse.run.protocol import Frame, Observation, Raised

_MOST_ERRORS = 5


def _raised(event: dict[str, Any]) -> Raised:
    frames, code = [], ""
    for path, line, function in event["frames"]:
        is_installed = in_wheel(path) != path
        frames.append(Frame(in_wheel(path), line or 0, function, is_installed))
        if is_installed:
            code = linecache.getline(path, line or 0).strip()
    return Raised(
        event["kind"],
        in_wheel(event["text"]),
        tuple(frames),
        code,
        event["module"],
        tuple(event["kinds"]),
        tuple(event["errnos"]),
    )


def _distinct(events: list[dict[str, Any]]) -> tuple[Raised, ...]:
    by_words = {(event["kind"], event["text"]): event for event in events}
    return tuple(map(_raised, list(by_words.values())[:_MOST_ERRORS]))


def _causes(errors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A process's error is the one that ended it, or else the last that it logged.

    The process that failed first comes first, since the others mostly report its end.
    """
    by_process: dict[int, dict[str, Any]] = {}
    for error in errors:
        if by_process.get(error["pid"], {}).get("event") != "fatal":
            by_process[error["pid"]] = error
    first_seen = [(error["kind"], error["text"]) for error in errors]
    return sorted(by_process.values(), key=lambda e: first_seen.index((e["kind"], e["text"])))


def with_events(seen: Observation, path: Path) -> Observation:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    errors: list[dict[str, Any]] = []
    of_plugins, deaths, kills = [], set(), set()
    for event in map(json.loads, lines):
        if event["event"] == "plugin":
            of_plugins.append(event)
        elif event["event"] == "outlived":
            errors.clear()
        elif event["event"] == "death":
            deaths.add((event["child"], event["signal"]))
        elif event["event"] == "kill":
            kills.add((event["child"], event["signal"]))
        else:
            errors.append(event)
    plugin_errors = _distinct(of_plugins)
    swallowed = {(error["kind"], error["text"]) for error in of_plugins}
    errors = [e for e in errors if e["event"] == "fatal" or (e["kind"], e["text"]) not in swallowed]
    return replace(
        seen,
        errors=_distinct(_causes(errors)),
        plugin_errors=plugin_errors,
        signals=tuple(sorted({signal for _, signal in deaths - kills})),
    )
