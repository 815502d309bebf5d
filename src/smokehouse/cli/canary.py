import argparse
from dataclasses import asdict
from datetime import date

from smokehouse.cli.build import add_build_options, build_options
from smokehouse.cli.findings import EXIT_CODES
from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import MARKS, Terminal, worst
from smokehouse.errors import BadInput
from smokehouse.lock.lockfile import current_lock
from smokehouse.nightly.canary import Forecast, forecast, trials
from smokehouse.nightly.github import add_to_summary
from smokehouse.release.formats import markdown_text
from smokehouse.wheels.sources import read_sources

_OUTCOMES = {"clear": "pass", "broken": "fail", "unknown": "not-run"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    text = "only the stacks as of today, or only the newest vLLM; default: both"
    parser.add_argument("--only", choices=("today", "newest"), help=text)
    text = "resolve as of this day, to replay a drift"
    parser.add_argument("--as-of", type=date.fromisoformat, metavar="DATE", help=text)
    add_build_options(parser)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, selection = selected(options)
    locked, exit_codes = [], []
    for stack, targets in selection:
        try:
            locked.append((stack.on(targets), current_lock(stack)))
        except BadInput as error:
            exit_codes.append(terminal.error(error))
    sources = read_sources(matrix.file.parent)
    building = build_options(options, matrix)
    for stack, lock, is_newest in trials(locked, options.only):
        found = forecast(stack, lock, is_newest, options.as_of, sources, building, terminal)
        terminal.answer.setdefault("forecasts", []).append(asdict(found) | {"line": found.line})
        _show(found, stack.tag, terminal)
        exit_codes.append(EXIT_CODES[found.verdict])
    return worst(exit_codes)


def _advice(found: Forecast, entry: str) -> list[str]:
    lines = []
    for culprit in found.culprits:
        bad = " together with ".join(f"{name} {first}" for name, first in culprit.packages.items())
        good = ", ".join(f"{name} {last}" for name, last in culprit.last_good.items())
        lines.append(f"It first breaks with {bad}. The last good is {good}.")
    if found.line:
        lines.append(f"Add to {entry}: {found.line}")
    return lines + ([found.remark] if found.remark else [])


def _show(found: Forecast, entry: str, terminal: Terminal) -> None:
    mark = MARKS[_OUTCOMES[found.verdict]]
    outlook = {
        "clear": "audits and imports",
        "broken": "would break",
        "unknown": "could not be tried",
    }
    if found.verdict == "clear" and found.served_on:
        outlook["clear"] = f"audits, imports, and serves on a virtual {found.served_on}"
    headline = f"{outlook[found.verdict]}; packages moved: {len(found.moved)}"
    terminal.say(mark, (f" {found.title}", "bold"), f" {headline}")
    for cause in found.causes:
        terminal.paragraph(cause, 4, first=(f"  {mark[0]}", mark[1]))
    advice = _advice(found, entry)
    for line in advice:
        terminal.paragraph(line, 4, first=("  →", "bold"))
    for line in found.moved:
        terminal.say(f"    {line}")
    lines = [f"### {mark[0]} {markdown_text(found.title)} {headline}", ""]
    lines += [f"- **{markdown_text(cause)}**" for cause in (*advice, *found.causes)]
    lines += [f"- {markdown_text(line)}" for line in found.moved]
    add_to_summary(lambda: "\n".join(lines) + "\n\n")
