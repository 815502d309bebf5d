import argparse
import sys
from pathlib import Path

from smokehouse.adhoc.check import check
from smokehouse.adhoc.pasted.environment import MAX_BYTES
from smokehouse.adhoc.request import make_request
from smokehouse.cli.findings import EXIT_CODES, show_report
from smokehouse.cli.options import add_fleet
from smokehouse.cli.terminal import Terminal
from smokehouse.errors import BadInput, first_few
from smokehouse.matrix.pins import PIN_KEYS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pins", nargs="*", metavar="PIN", help="vllm==0.11.2, or a wheel")
    parser.add_argument(
        "--from", dest="source", metavar="FILE", help="a pasted report or package list; - for stdin"
    )
    add_fleet(parser)
    parser.add_argument("--glibc", help="the system's, such as 2.35")
    parser.add_argument("--dtype", help="float16, bfloat16 or float32")
    parser.add_argument("--as-of", metavar="DATE", help="default: the day after the newest pin")


def _read(source: str) -> str:
    if source == "-":
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    elif Path(source).exists() and not Path(source).is_dir():
        with Path(source).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    else:
        raise BadInput(f"there is no file {source}.", "correct the path, or give - to paste.")
    if len(data) > MAX_BYTES or b"\0" in data:
        fix = f"save the report as UTF-8, and keep it under {MAX_BYTES >> 20} MiB."
        raise BadInput("too large, or UTF-16, or not text.", fix, source)
    return data.decode("utf-8-sig", "replace")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    keys = ("target", "backend", "dtype", "as_of", "python", "driver", "glibc")
    text = _read(options.source) if options.source else None
    request = make_request(
        options.pins, text, options.source, **{key: getattr(options, key) for key in keys}
    )
    report = check(request, terminal)
    terminal.answer |= report.to_json() | {"understood": dict(report.understood)}
    main_first = sorted(request.pins, key=lambda pin: pin.name not in PIN_KEYS.values())
    unreadable = [mention.name for mention in request.unreadable]
    shown = {**report.understood, "packages": first_few([*main_first, *unreadable], 12)}
    terminal.paragraph("; ".join(f"{key} {value}" for key, value in shown.items()), 0)
    show_report("this stack", report, terminal)
    return EXIT_CODES[report.verdict]
