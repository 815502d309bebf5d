"""The grid as JSON, Markdown, JUnit and one HTML page."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any
from xml.etree import ElementTree

import jinja2
from markupsafe import Markup, escape

from smokehouse.errors import first_few
from smokehouse.files import PACKAGE
from smokehouse.progress import SYMBOLS
from smokehouse.release.gate import by_targets
from smokehouse.release.grid import NO_IMAGE, Grid, GridCell, Row
from smokehouse.results import now

SUMMARY_BYTES = 1_000_000  # GitHub drops a job's summary that is over 1 MiB.
LEGEND = (
    "The steps are audit, import, compile, launch on a virtual card, and forward on real hardware. "
    "A CPU needs neither compile nor launch. "
    "✓ passed, ✗ failed, ○ needed and not run, · not needed."
)
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f\ufffe\uffff]")


def plain(text: object) -> str:
    """Logs have colours and control characters, which XML cannot hold."""
    return _UNPRINTABLE.sub("", str(text))


def with_code(text: str) -> Markup:
    """Messages set what is to be typed between backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(plain(text)))))


def facts_of(grid_cell: GridCell) -> list[str]:
    driver = grid_cell.oldest_driver and f"driver {grid_cell.oldest_driver.partition('.')[0]}+"
    return [text for text in (grid_cell.backend, driver) if text]


def remarks_of(row: Row) -> list[str]:
    """All that stands against a release, and what else its cells show, each once."""
    said = (
        (grid_cell.target, text)
        for grid_cell in row.cells.values()
        for text in (*grid_cell.causes, *filter(None, [grid_cell.aside]))
        if grid_cell.outcome == "pass" or text == grid_cell.aside or not row.digest
        if text is not NO_IMAGE
    )
    return [*row.reasons, *by_targets(said)]


def versions_in_words(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def essentials_of(row: Row) -> Iterator[str]:
    """What the page shows of a stack, as sentences."""
    if row.live:
        has = f", with {versions_in_words(row.live_versions)}" if row.live_versions else ""
        yield f"The live image is `{row.live}`{has}."
    if row.is_waiting and row.digest:
        yield f"The newest image has {versions_in_words(row.versions)}."
    yield from remarks_of(row)
    for name, how in row.models.items():
        yield f"The model {name}: {how}."
    if row.digest and row.never_on_hardware:
        yield f"It has never run on a real {', '.join(row.never_on_hardware)}."
    if row.changes:
        yield f"Since the last release: {first_few(row.changes, 8)}."
    if len(row.nights) > 1:
        yield f"Lately: {', '.join(f'{day} {ending}' for day, ending in row.nights[-5:])}."


def status_of(row: Row) -> str:
    """Of the last turn at the gate, if that judged this image."""
    release = row.release
    if not release or (release.digest != row.digest and release.status != "rolled-back"):
        return ""
    if release.candidate:
        return "candidate"
    return "released" if release.status == "unchanged" else release.status.replace("-", " ")


def as_json(grid: Grid) -> list[dict[str, Any]]:
    of_the_page = ("checks", "steps", "servings")
    names = [each.name for each in fields(GridCell) if each.name not in of_the_page]

    def cell(grid_cell: GridCell) -> dict[str, Any]:
        steps = [step._asdict() for step in grid_cell.steps]
        return {name: getattr(grid_cell, name) for name in names} | {"steps": steps}

    return [
        {
            "stack": row.stack,
            "digest": row.digest,
            "release": status_of(row) or None,
            "live": row.live,
            "alarms": row.alarms,
            "standing": row.standing,
            "reasons": row.reasons,
            "models": row.models,
            "changes": row.changes,
            "versions": row.versions,
            "nights": [night._asdict() for night in row.nights],
            "cells": list(map(cell, row.cells.values())),
        }
        for row in grid.rows
    ]


def markdown_text(text: str) -> str:
    line = " ".join(plain(text).split())
    return re.sub(r"[\\`*_\[\]<>|&~@#$:!]", lambda found: f"&#{ord(found[0])};", line)


def _table_of_models(grid: Grid) -> list[str]:
    rows = [
        (row.stack, model, cell.card, ", ".join((serving.how, *serving.facts)))
        for row in grid.rows
        for cell in row.cells.values()
        for model, serving in cell.servings.items()
        if model and serving.facts
    ]
    table = [("stack", "model", "card", "result"), ("---",) * 4, *rows] if rows else []
    return ["", *(f"| {' | '.join(map(markdown_text, each))} |" for each in table)]


def as_markdown(grid: Grid) -> str:
    def cell(grid_cell: GridCell | None) -> str:
        if not grid_cell:
            return ""
        lines = [
            f"{grid_cell.climb} **{grid_cell.label}**",
            *map(markdown_text, facts_of(grid_cell)),
        ]
        return "<br>".join(lines)

    lines = ["## Smokehouse", "", grid.summary, ""]
    for row in grid.rows:
        lines += [
            f"> [!CAUTION]\n> {markdown_text(f'{row.stack}: {alarm}')}\n" for alarm in row.alarms
        ]
    for row in grid.rows:
        lines.append(f"- **{markdown_text(row.stack)}** {row.headline}.")
        lines += [f"  - {markdown_text(remark[:600])}" for remark in essentials_of(row)]
    columns = (f"{markdown_text(grid.card_of(target))}<br>{target}" for target in grid.targets)
    lines += ["", f"| stack | {' | '.join(columns)} |", "| --- " * (len(grid.targets) + 1) + "|"]
    for row in grid.rows:
        title = "<br>".join(filter(None, (f"**{markdown_text(row.stack)}**", status_of(row))))
        lines.append(f"| {title} | {' | '.join(cell(row.cells.get(t)) for t in grid.targets)} |")
    lines += ["", LEGEND, *_table_of_models(grid)]
    data = "\n".join(lines).encode()
    if len(data) > SUMMARY_BYTES:
        data = data[:SUMMARY_BYTES].rpartition(b"\n")[0] + b"\n\nThe HTML report has the rest."
    return data.decode() + "\n"


def as_junit(grid: Grid) -> str:
    """A test for each cell. One that lacks its required rung is skipped, and never passed."""
    root = ElementTree.Element("testsuites", name="smokehouse")
    for row in grid.rows:
        cases = [("release", "fail", row.alarms)] if row.alarms else []
        cases += [(s.target, s.outcome, s.causes) for s in row.cells.values()]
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
    environment.filters |= {"plain": plain, "facts": facts_of, "remarks": remarks_of}
    environment.filters["with_code"] = with_code
    template = (PACKAGE / "templates/report.html.j2").read_text(encoding="utf-8")
    page = environment.from_string(template)
    return page.render(grid=grid, marks=SYMBOLS, time=now(), legend=LEGEND)
