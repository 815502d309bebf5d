"""The grid as JSON, Markdown, JUnit and one HTML page."""

import re
from dataclasses import fields
from importlib.resources import files
from typing import Any
from xml.etree import ElementTree

import jinja2

from smokehouse.progress import SYMBOLS
from smokehouse.release.grid import Grid, Row, Square
from smokehouse.results import now

SUMMARY_BYTES = 1_000_000  # GitHub drops a job's summary that is over 1 MiB.
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f\ufffe\uffff]")


def plain(text: object) -> str:
    """Logs have colours and control characters, which XML cannot hold."""
    return _UNPRINTABLE.sub("", str(text))


def facts_of(square: Square) -> list[str]:
    driver = square.oldest_driver and f"driver {square.oldest_driver.partition('.')[0]}+"
    return [text for text in (square.backend, driver) if text]


def status_of(row: Row) -> str:
    """Of the last turn at the gate, if that judged this image."""
    release = row.release
    if not release or (release.digest != row.digest and release.status != "rolled-back"):
        return ""
    return "released" if release.status == "unchanged" else release.status.replace("-", " ")


def as_json(grid: Grid) -> list[dict[str, Any]]:
    names = [each.name for each in fields(Square) if each.name != "checks"]
    return [
        {
            "stack": row.stack,
            "digest": row.digest,
            "release": status_of(row) or None,
            "alarms": row.alarms,
            "cells": [{name: getattr(s, name) for name in names} for s in row.squares.values()],
        }
        for row in grid.rows
    ]


def markdown_text(text: str) -> str:
    return re.sub(
        r"[\\`*_\[\]<>|&~@#$:!]", lambda found: f"&#{ord(found[0])};", " ".join(plain(text).split())
    )


def as_markdown(grid: Grid) -> str:
    def cell(square: Square | None) -> str:
        if not square:
            return ""
        lines = [
            f"{SYMBOLS[square.outcome]} **{square.label}**",
            *map(markdown_text, facts_of(square)),
        ]
        return "<br>".join(lines)

    lines = ["## Smokehouse", ""]
    for row in grid.rows:
        lines += [
            f"> [!CAUTION]\n> {markdown_text(f'{row.stack}: {alarm}')}\n" for alarm in row.alarms
        ]
    lines += [f"| stack | {' | '.join(grid.targets)} |", "| --- " * (len(grid.targets) + 1) + "|"]
    for row in grid.rows:
        title = "<br>".join(filter(None, (f"**{markdown_text(row.stack)}**", status_of(row))))
        lines.append(f"| {title} | {' | '.join(cell(row.squares.get(t)) for t in grid.targets)} |")
    lines.append("")
    for outcome, heading in (("fail", "Failures"), ("not-run", "Not proven")):
        listed = [
            f"- **{markdown_text(row.stack)} on {square.target}**: {markdown_text(cause[:600])}"
            for row in grid.rows
            for square in row.squares.values()
            for cause in square.causes
            if square.outcome == outcome
        ]
        lines += [f"### {heading}", "", *listed, ""] if listed else []
    data = "\n".join(lines).encode()
    if len(data) > SUMMARY_BYTES:
        data = data[:SUMMARY_BYTES].rpartition(b"\n")[0] + b"\n\nThe HTML report has the rest."
    return data.decode() + "\n"


def as_junit(grid: Grid) -> str:
    """A test for each cell. One that lacks its required rung is skipped, and never passed."""
    root = ElementTree.Element("testsuites", name="smokehouse")
    for row in grid.rows:
        cases = [("release", "fail", row.alarms)] if row.alarms else []
        cases += [(s.target, s.outcome, s.causes) for s in row.squares.values()]
        outcomes = [outcome for _, outcome, _ in cases]
        counts = {
            "tests": len(cases),
            "failures": outcomes.count("fail"),
            "skipped": outcomes.count("not-run"),
        }
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            {key: str(n) for key, n in counts.items()},
            name=row.stack,
            errors="0",
        )
        for name, outcome, causes in cases:
            case = ElementTree.SubElement(suite, "testcase", classname=row.stack, name=name)
            if outcome != "pass":
                kind = "failure" if outcome == "fail" else "skipped"
                ElementTree.SubElement(case, kind, message=plain(causes[0])).text = plain(
                    "\n".join(causes)
                )
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def as_html(grid: Grid) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"plain": plain, "facts": facts_of, "status": status_of}
    template = (files("smokehouse") / "templates/report.html.j2").read_text(encoding="utf-8")
    return environment.from_string(template).render(grid=grid, marks=SYMBOLS, time=now())
