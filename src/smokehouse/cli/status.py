import argparse
from typing import Any

from smokehouse.cli.selection import add_selection, selected_releases
from smokehouse.cli.terminal import MARKS, Terminal, worst
from smokehouse.cli.verify import proof_in_words
from smokehouse.errors import Broken, SmokehouseError
from smokehouse.release.formats import versions_in_words
from smokehouse.release.history import CANDIDATE, History
from smokehouse.release.publish import Publisher
from smokehouse.release.statements import main_among, versions_in

_MOST_SHOWN = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, entries = selected_releases(options)
    publisher, exit_codes = Publisher(matrix.repository(), dry_run=True), []
    terminal.answer["stacks"] = []
    for stack, *_ in entries:
        try:
            status = _status(publisher, publisher.history(stack.tag))
        except SmokehouseError as error:
            exit_codes.append(terminal.error(error))
            continue
        terminal.answer["stacks"].append(status)
        _show(status, publisher.name, terminal)
        if status["serving"] and not status["live"]:
            exit_codes.append(Broken.exit_code)
    return worst(exit_codes)


def _status(publisher: Publisher, history: History) -> dict[str, Any]:
    live = None
    if entry := history.live:
        images = []
        for arch, evidence in history.images_of(entry.tag).items():
            sbom = history.sbom_of(entry.tag, arch)
            versions = main_among(versions_in(sbom)) if sbom else {}
            images.append(
                {"arch": arch, "versions": versions, "targets": evidence.get("targets", {})}
            )
        live = {
            "tag": entry.tag,
            "reference": f"{publisher.name}@{history.serving}",
            "since": history.live_since(entry.tag).isoformat(),
            **images[0],
            "notes": history.evidence_of(entry.tag).get("notes", []),
            "images": images,
        }
    was_released = any(e.tag[-12:] in (history.candidate or "") for e in history.releases)
    return {
        "stack": history.stack,
        "serving": history.serving,
        "live": live,
        "candidate": None if was_released else history.candidate,
        "releases": [
            {"tag": each.tag, "day": str(each.day), "withdrawn": each.is_withdrawn}
            for each in history.releases
        ],
    }


def _show(status: dict[str, Any], repository: str, terminal: Terminal) -> None:
    stack, live, lines = status["stack"], status["live"], []
    if live:
        since = live["since"][:16].replace("T", " at ")
        terminal.say(
            MARKS["pass"], (f" {stack}", "bold"), f" serves {live['tag']}, since {since} UTC"
        )
        lines.append(("pull", live["reference"]))
        for image in live["images"]:
            lines.append(
                (
                    image["arch"] if live["images"][1:] else "has",
                    versions_in_words(image["versions"]),
                )
            )
            lines += [(target, proof_in_words(proof)) for target, proof in image["targets"].items()]
        lines += [("note", note) for note in live["notes"]]
    elif status["serving"]:
        text = f" serves {status['serving']}, which is no release. Find out who moved its tag."
        terminal.say(MARKS["fail"], (f" {stack}", "bold"), text)
    else:
        terminal.say(MARKS["not-run"], (f" {stack}", "bold"), " has no release")
    if status["candidate"]:
        lines.append(("candidate", f"{repository}:{stack}{CANDIDATE}, which is no release"))
    others = [each for each in status["releases"] if not live or each["tag"] != live["tag"]]
    for each in others[:_MOST_SHOWN]:
        lines.append(("withdrawn" if each["withdrawn"] else "released", each["tag"]))
    if len(others) > _MOST_SHOWN:
        lines.append(("", f"and {len(others) - _MOST_SHOWN} more, which --json lists"))
    for label, text in lines:
        terminal.paragraph(text, 14, first=(f"  {label}", "dim"))
