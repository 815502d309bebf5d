import argparse
from functools import partial
from pathlib import Path

from smokehouse.cli.options import add_fleet, read_source
from smokehouse.cli.terminal import Terminal
from smokehouse.errors import BadInput
from smokehouse.matrix.starter import update_starter, write_starter

_FLEET = ("target", "backend", "python", "driver", "arch")
_USUAL_FLEET = ("t4", "a100", "l4", "h100")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, help="default: the matrix's folder")
    text = "a lock, a list of packages or a report to start from; - for stdin"
    parser.add_argument("--from", dest="source", metavar="FILE", help=text)
    text = "bring the workflows, the schema and the wheel up to date, and nothing else"
    parser.add_argument("--update", action="store_true", help=text)
    text = "write the workflows for GitHub Enterprise Server"
    parser.add_argument("--enterprise-server", action="store_true", help=text)
    add_fleet(parser)


def _adopted(options: argparse.Namespace, folder: Path, terminal: Terminal) -> str:
    # These bring the audit, which the plain starter does not need.
    from smokehouse.adhoc.adopt import matrix_for
    from smokehouse.adhoc.request import make_request

    fleet = {key: getattr(options, key) for key in _FLEET}
    text = read_source(options.source)
    request = make_request(
        [], text, options.source, default_target=_USUAL_FLEET, as_of="release", **fleet
    )
    if request.target_names == _USUAL_FLEET and not options.target:
        terminal.note(f"It names no GPU, so `targets` is {', '.join(_USUAL_FLEET)}. Edit it.")
    return matrix_for(request, folder, terminal)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    if not options.source and any(getattr(options, key) for key in _FLEET):
        raise BadInput("those flags describe what --from names.", "add --from, or edit the matrix.")
    folder = options.folder or options.matrix.parent
    make_matrix = partial(_adopted, options, folder, terminal) if options.source else None
    if not options.update:
        written = write_starter(
            folder, options.matrix.name, terminal, options.enterprise_server, make_matrix
        )
        then = "Next: edit the matrix, then run `smokehouse lock` and `smokehouse smoke`."
    elif options.source or not (folder / options.matrix.name).is_file():
        raise BadInput("--update is for a folder that has a matrix.", "leave it or --from out.")
    else:
        written = update_starter(folder, terminal, options.enterprise_server)
        then = "Next: run `smokehouse render`, and commit." if written else "All is up to date."
    for path in written:
        terminal.say(f"wrote {path}")
    terminal.answer["files"] = list(map(str, written))
    if options.enterprise_server:
        terminal.say("The jobs wait for runners of your own that have the label ubuntu-latest.")
    terminal.say(then)
    return 0
