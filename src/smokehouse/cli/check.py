import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from smokehouse.adhoc.check import Subject, from_pins, judge_subject
from smokehouse.adhoc.pasted.environment import MAX_BYTES
from smokehouse.adhoc.request import Request, make_request
from smokehouse.adhoc.run.serving import FIX_SECONDS, Serving, make_serving
from smokehouse.cli.findings import EXIT_CODES, show_report
from smokehouse.cli.options import add_fleet, seconds
from smokehouse.cli.terminal import Terminal
from smokehouse.engines.vllm.serve_arguments import parse_serve_arguments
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
    in_place_of_pins = parser.add_mutually_exclusive_group()
    in_place_of_pins.add_argument(
        "--env", type=Path, metavar="DIR", help="an installed environment"
    )
    in_place_of_pins.add_argument("--image", metavar="REF", help="anybody's image")
    run = parser.add_argument_group("a run on virtual cards, which executes the packages' code")
    run.add_argument("--run", action="store_true", help="install the stack, and serve a model")
    run.add_argument("--model", metavar="M", help="a folder, a config.json or a name on the hub")
    run.add_argument("--serve-args", metavar='"..."', help="the flags of `vllm serve`")
    run.add_argument("--gpus", type=int, metavar="N", help="default: what the arguments take")
    text = f"for trying fixes on each card; default: {FIX_SECONDS}"
    run.add_argument("--fix-time", type=seconds, default=FIX_SECONDS, metavar="SECONDS", help=text)
    run.add_argument("--no-fixes", action="store_true", help="try none")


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


def _serving(options: argparse.Namespace, request: Request, terminal: Terminal) -> Serving | None:
    implying = (options.model, options.serve_args, options.gpus)
    if not options.run and all(each is None for each in implying):
        return None
    if len(request.backends) > 1:
        raise BadInput("a run has one backend.", "give --backend once, and check again for each.")
    return make_serving(
        options.model,
        options.serve_args or "",
        options.gpus,
        request.dtype,
        next(iter(request.backends), None),
        0 if options.no_fixes else options.fix_time,
        terminal,
    )


def _installed(options: argparse.Namespace, request: Request, terminal: Terminal) -> Subject:
    from smokehouse.adhoc import installed  # It brings the engine's SDK, which pins do not need.

    if options.env:
        return installed.in_environment(request, options.env, terminal)
    return installed.in_image(request, options.image, terminal)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    keys = ("target", "backend", "dtype", "as_of", "python", "driver", "glibc")
    settings = {key: getattr(options, key) for key in keys}
    settings["dtype"] = (
        parse_serve_arguments(options.serve_args or "").get("--dtype") or options.dtype
    )
    text = _read(options.source) if options.source else None
    is_installed = bool(options.env or options.image)
    request = make_request(
        options.pins, text, options.source, is_installed=is_installed, **settings
    )
    serving = _serving(options, request, terminal)
    subject = (
        _installed(options, request, terminal) if is_installed else from_pins(request, terminal)
    )
    report = judge_subject(request, subject, terminal, serving)
    terminal.answer |= report.to_json() | {"understood": dict(report.understood)}
    terminal.answer["packages"] = list(map(asdict, report.packages))
    shown = dict(report.understood)
    if not is_installed:
        main_first = sorted(request.pins, key=lambda pin: pin.name not in PIN_KEYS.values())
        unreadable = [mention.name for mention in request.unreadable]
        shown["packages"] = first_few([*main_first, *unreadable], 12)
    terminal.paragraph("; ".join(f"{key} {value}" for key, value in shown.items()), 0)
    show_report("this stack", report, terminal)
    return EXIT_CODES[report.verdict]
