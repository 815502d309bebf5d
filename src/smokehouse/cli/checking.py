"""From the arguments of `check` to its report."""

import argparse
from dataclasses import replace

from smokehouse.adhoc.check import judge_subject
from smokehouse.adhoc.pinned import from_pins
from smokehouse.adhoc.request import Request, Subject, make_request
from smokehouse.adhoc.run.question import Question, make_question
from smokehouse.audit.findings import Report
from smokehouse.cli.terminal import Terminal
from smokehouse.engines.vllm.serve_arguments import parse_serve_arguments


def _question(options: argparse.Namespace, request: Request, terminal: Terminal) -> Question | None:
    implying = (options.model, options.serve_args, options.gpus, options.requests)
    if not options.run and all(each is None for each in implying):
        return None
    seconds = 0 if options.no_fixes else options.fix_time
    question = make_question(
        request, options.model, options.gpus, seconds, terminal, options.requests
    )
    return replace(question, deadline=options.deadline)


def _installed(options: argparse.Namespace, request: Request, terminal: Terminal) -> Subject:
    from smokehouse.adhoc import installed  # It brings the engine's SDK, which pins do not need.

    if options.env:
        return installed.in_environment(request, options.env, terminal)
    return installed.in_image(request, options.image, terminal)


def checked(
    options: argparse.Namespace, text: str | None, terminal: Terminal
) -> tuple[Report, int]:
    """With the size of its wheels, if the report rests on nothing but what indexes hold."""
    keys = ("target", "backend", "dtype", "as_of", "python", "driver", "glibc", "arch", "compat")
    settings = {key: getattr(options, key) for key in keys}
    settings["variables"] = options.variables
    settings["arguments"] = parse_serve_arguments(options.serve_args or "")
    is_installed = bool(options.env or options.image)
    request = make_request(
        options.pins, text, options.source, is_installed=is_installed, **settings
    )
    question = _question(options, request, terminal)
    request = replace(request, will_run=bool(question))
    subject = (
        _installed(options, request, terminal) if is_installed else from_pins(request, terminal)
    )
    report = judge_subject(request, subject, terminal, question)
    names_files = request.other_files or request.arguments.words
    if question or names_files or any(pin.file for pin in request.pins):
        return report, 0
    return report, sum(wheel.size for wheel in subject.wheels)
