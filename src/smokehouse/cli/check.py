import argparse
from dataclasses import asdict
from pathlib import Path

from smokehouse.adhoc import FIX_SECONDS
from smokehouse.audit.findings import Report, entry_for, keep_report, kept_report
from smokehouse.cli.findings import EXIT_CODES, show_report
from smokehouse.cli.options import add_fleet, add_model, read_source, seconds
from smokehouse.cli.terminal import Terminal
from smokehouse.errors import first_few
from smokehouse.wheels.sources import read_sources

_FRESH_SECONDS = 600  # how long PyPI lets its pages be cached
_MAIN_PACKAGES = ("vllm", "torch", "xformers", "flashinfer-python")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pins", nargs="*", metavar="PIN", help="vllm==0.11.2, or a wheel")
    text = "a lock, a list of packages or a report; - for stdin"
    parser.add_argument("--from", dest="source", metavar="FILE", help=text)
    add_fleet(parser)
    text = "with NVIDIA's forward-compatible libraries, where the driver is too old"
    parser.add_argument("--compat", action="store_true", help=text)
    parser.add_argument("--glibc", help="the system's, such as 2.35")
    parser.add_argument("--dtype", help="float16, bfloat16 or float32")
    text = "a variable of the server; repeat it"
    parser.add_argument(
        "--set", dest="variables", action="append", default=[], metavar="NAME=VALUE", help=text
    )
    text = "or `release`, the day after the newest pin; default: today, or that for a report"
    parser.add_argument("--as-of", metavar="DATE", help=text)
    in_place_of_pins = parser.add_mutually_exclusive_group()
    text = "an installed environment"
    in_place_of_pins.add_argument("--env", type=Path, metavar="DIR", help=text)
    in_place_of_pins.add_argument("--image", metavar="REF", help="anybody's image")
    run = parser.add_argument_group("a run on virtual cards, which executes the packages' code")
    run.add_argument("--run", action="store_true", help="install the stack, and serve a model")
    add_model(run)
    run.add_argument("--requests", type=Path, metavar="FILE", help="your own, as JSON lines")
    text = f"for trying fixes on each card; default: {FIX_SECONDS}"
    run.add_argument("--fix-time", type=seconds, default=FIX_SECONDS, metavar="SECONDS", help=text)
    text = "for a server that makes no progress; default: 900"
    run.add_argument("--deadline", type=seconds, metavar="SECONDS", help=text)
    run.add_argument("--no-fixes", action="store_true", help="try none")


def _entry(options: argparse.Namespace, text: str | None) -> Path:
    asked = {key: value for key, value in vars(options).items() if key not in ("json", "verbose")}
    sources = read_sources(Path())
    return entry_for(asked, text, sources, sources.local_files())


def _report(options: argparse.Namespace, terminal: Terminal) -> Report:
    text = read_source(options.source) if options.source else None
    entry = _entry(options, text)
    if report := kept_report(entry, _FRESH_SECONDS):
        return report
    # Importing the audit takes several times as long as giving a kept report.
    from smokehouse.cli.checking import checked

    report, bytes_from_indexes = checked(options, text, terminal)
    keep_report(entry, report, bytes_from_indexes)
    return report


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    report = _report(options, terminal)
    terminal.answer |= report.to_json() | {"understood": dict(report.understood)}
    terminal.answer["packages"] = list(map(asdict, report.packages))
    shown = dict(report.understood)
    if "packages" in shown:
        pins = shown["packages"].split(", ")
        pins.sort(key=lambda pin: pin.partition("=")[0] not in _MAIN_PACKAGES)
        shown["packages"] = first_few(pins, 12)
    terminal.paragraph("; ".join(f"{key} {value}" for key, value in shown.items()), 0)
    show_report("this stack", report, terminal)
    return EXIT_CODES[report.verdict]
