import argparse
import itertools
from dataclasses import replace

import yaml

from smokehouse.adhoc.request import make_request
from smokehouse.adhoc.run.question import make_question
from smokehouse.adhoc.suggest import candidates, none_is_clear, releases_that_know
from smokehouse.cli.findings import EXIT_CODES
from smokehouse.cli.options import add_fleet, add_model
from smokehouse.cli.terminal import Terminal
from smokehouse.engines.vllm.serve_arguments import parse_serve_arguments
from smokehouse.errors import BadInput
from smokehouse.models import read_config
from smokehouse.portable.model_files import CONFIG


def configure(parser: argparse.ArgumentParser) -> None:
    add_fleet(parser)
    text = "pass over a release that needs NVIDIA's forward-compatible libraries"
    parser.add_argument("--no-compat", action="store_true", help=text)
    add_model(parser.add_argument_group("confirm the winner by a run, which executes its code"))


def _tell_releases(model: str, terminal: Terminal) -> int:
    request = make_request(["vllm"], target="a100")  # Any card will do: it only picks the wheels.
    config = make_question(request, model, None, 0, terminal).files[CONFIG]
    names = read_config(config).get("architectures")
    if not (names and isinstance(names, list) and all(isinstance(each, str) for each in names)):
        raise BadInput("it has no list of `architectures`.", "add the model's class there.", model)
    oldest, newest = releases_that_know(request, names, terminal)
    terminal.answer |= {"architectures": names, "oldest": oldest, "newest": newest}
    terminal.say(f"# vLLM knows {' or '.join(names)} from {oldest} to {newest}.")
    terminal.say("# Add --target for a stack that is run with the model on that card.")
    return 0


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    """The output is YAML, with the reasons as comments."""
    keys = ("target", "backend", "python", "driver", "arch")
    fleet = {key: getattr(options, key) for key in keys}
    if options.model and not any((*fleet.values(), options.serve_args, options.gpus)):
        return _tell_releases(options.model, terminal)
    request = make_request(["vllm"], as_of="release", **fleet)
    may_need_compat = bool(request.driver)
    request = replace(request, compat=may_need_compat and not options.no_compat)
    question = None
    if options.model or options.serve_args or options.gpus:
        arguments = parse_serve_arguments(options.serve_args or "")
        # A promised backend is not forced.
        fleet_only = replace(request, backends=(), arguments=arguments)
        question = make_question(fleet_only, options.model, options.gpus, 0, terminal)
    tried = list(candidates(request, question, terminal))
    passed_over = [candidate for candidate in tried if not candidate.entry]
    terminal.answer["passed_over"] = [
        {"vllm": c.version, "verdict": c.verdict, "reason": c.reason} for c in passed_over
    ]
    winner = tried[-1]
    terminal.answer["stacks"] = winner.entry or {}
    for reason, group in itertools.groupby(passed_over, key=lambda candidate: candidate.reason):
        terminal.say(f"# Not {', '.join(candidate.version for candidate in group)}. {reason}")
    if not (winner.entry and winner.report):
        raise none_is_clear(tried)
    terminal.answer |= winner.report.to_json()
    for finding in winner.report.findings:
        message = " ".join(finding.message.split())
        terminal.say(f"# Warning on {', '.join(finding.targets)}: {message}")
    if any(entry.get("compat") for entry in winner.entry.values()):
        terminal.say("# On this driver it needs `compat`. --no-compat finds one that does not.")
    for cell in winner.report.cells:
        if cell.run and cell.run.outcome == "pass":
            terminal.say(f"# It served the model on a virtual {cell.run.card}.")
    entry = yaml.safe_dump(
        {"stacks": winner.entry}, sort_keys=False, width=200, default_flow_style=None
    )
    terminal.say(entry.rstrip())
    return EXIT_CODES[winner.verdict]
