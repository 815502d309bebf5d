"""The `smokehouse` command."""

import argparse
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from smokehouse import __version__, verbose
from smokehouse.cli.terminal import Terminal
from smokehouse.errors import BadInput, SmokehouseError, Unavailable, suggest

# What each command does, and an example of its arguments.
COMMANDS = {
    "init": ("write a starter matrix, noxfile and workflows", "my-images"),
    "list": ("list the cells", "'vllm0.35-*' t4"),
    "lock": (
        "resolve, write the locks, and render",
        "vllm0.35-cu130 --upgrade-package transformers",
    ),
    "render": ("write the Dockerfiles", "--check"),
    "audit": ("judge the locked stacks by their wheels' bytes", "vllm0.35-cu130 t4"),
    "build": ("build the images", "vllm0.35-cu130 --push"),
    "smoke": ("prove each cell as far as this machine can", "vllm0.35-cu130 t4 --require compile"),
    "calibrate": ("compare the virtual card with this machine's real one", "vllm0.35-cu130 h100"),
    "release": ("publish what the evidence allows", "vllm0.35-cu130 --dry-run"),
    "status": ("what the registry serves, since when and on what evidence", "vllm0.35-cu130"),
    "deploy": ("print manifests that serve a model as it was proven", "vllm0.35-cu130 chat h100"),
    "upgrade": ("compare a stack with itself on another vLLM", "vllm0.35-cu130 --to 0.36.0"),
    "compare": ("compare each stack with itself in an earlier checkout", "../main --no-run"),
    "verify": (
        "check a released image's signature and evidence, with no matrix",
        "registry.example.com/team/vllm:vllm0.35-cu130 --key cosign.pub",
    ),
    "scan": ("scan the released images for known vulnerabilities", "vllm0.35-cu130"),
    "doctor": ("what this machine and this repository lack for a night", "--json"),
    "report": ("the grid of stacks and targets", "--html report.html"),
    "canary": ("what would break if the stacks were resolved today", "vllm0.35-cu130 --only today"),
    "nightly": ("the steps of the nightly workflow", "smoke --job 0"),
    "check": (
        "audit any pins, environment or image, and run a model on it, with no matrix",
        "vllm==0.35.0 --target t4 --model Qwen/Qwen3-8B",
    ),
    "exec": ("run any program on virtual cards", "--target t4 --env .venv -- pytest tests"),
    "suggest": (
        "find the newest stack that audits clear for a fleet",
        "--target t4 --target a100 --driver 550",
    ),
    "cache": ("show the cache, or prune it", "--prune 14"),
    "schema": ("print the matrix's JSON Schema", "> matrix.schema.json"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}.", f"see `{self.prog} --help`.")


def _common_options() -> argparse.ArgumentParser:
    parser = _Parser(prog="smokehouse", add_help=False, allow_abbrev=False)
    usual = Path("matrix.yaml")
    parser.add_argument("--matrix", type=Path, default=usual, metavar="FILE", help="another matrix")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    text = "show each child command, request and cache hit on standard error"
    parser.add_argument("--verbose", action="store_true", help=text)
    return parser


def _overview() -> str:
    rows = "\n".join(f"  {name:9} {summary}" for name, (summary, _) in COMMANDS.items())
    return f"usage: smokehouse COMMAND [--matrix FILE] [--json] [--verbose] [--help]\n\n{rows}"


def _with_serve_args_joined(arguments: Sequence[str]) -> list[str]:
    """argparse would take its value, which begins with a dash, for another flag."""
    joined: list[str] = []
    for word in arguments:
        if joined[-1:] == ["--serve-args"]:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _split_at_dashes(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """What follows `exec --` is another program's, whatever flags of ours it has."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    if "exec" not in arguments[:end]:
        return arguments, ()
    return arguments[:end], arguments[end + 1 :]


def dispatch(arguments: Sequence[str], terminal: Terminal) -> int:
    arguments, after_dashes = _split_at_dashes(arguments)
    common, rest = _common_options().parse_known_args(_with_serve_args_joined(arguments))
    name = rest.pop(0) if rest else "--help"
    if name in ("-h", "--help", "--version"):
        print(f"smokehouse {__version__}" if name == "--version" else _overview())
        return 0 if arguments else BadInput.exit_code
    if name not in COMMANDS:
        raise BadInput(f"unknown command `{name}`.", suggest(name, COMMANDS))
    # Only the chosen command is imported: `list` should not wait for the docker SDK.
    command = importlib.import_module(f"smokehouse.cli.{name}")
    summary, example = COMMANDS[name]
    parser = _Parser(
        prog=f"smokehouse {name}",
        description=summary,
        epilog=f"example:\n  smokehouse {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[_common_options()],
        allow_abbrev=False,
    )
    command.configure(parser)
    options = parser.parse_intermixed_args(rest, common)
    options.after_dashes = after_dashes
    with verbose.shown(terminal.note) if options.verbose else nullcontext():
        return int(command.run(options, terminal))


def _as_error(error: OSError) -> SmokehouseError:
    message = f"{error.strerror or error}."
    return Unavailable(message, "check the path and its permissions.", error.filename)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    gc.set_threshold(200_000)  # Facts are many small objects, and slow to walk.
    terminal = Terminal(as_json="--json" in _split_at_dashes(arguments)[0])
    # A cancelled CI job must clean up its container as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return terminal.finish(dispatch(arguments, terminal))
    except SmokehouseError as error:
        return terminal.finish(terminal.error(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return terminal.finish(terminal.error(_as_error(error)))
    except KeyboardInterrupt:
        terminal.note("Interrupted.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
