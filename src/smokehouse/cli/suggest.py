import argparse
import itertools

import yaml

from smokehouse.adhoc.request import make_request
from smokehouse.adhoc.suggest import candidates, none_is_clear
from smokehouse.cli.options import add_fleet
from smokehouse.cli.terminal import Terminal

configure = add_fleet


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    """The output is YAML, with the reasons as comments."""
    keys = ("target", "backend", "python", "driver")
    request = make_request(["vllm"], **{key: getattr(options, key) for key in keys})
    tried = list(candidates(request, terminal))
    passed_over = [candidate for candidate in tried if candidate.verdict != "clear"]
    terminal.answer["passed_over"] = [
        {"vllm": c.version, "verdict": c.verdict, "reason": c.reason} for c in passed_over
    ]
    terminal.answer["stacks"] = tried[-1].entry or {}
    for reason, group in itertools.groupby(passed_over, key=lambda candidate: candidate.reason):
        terminal.say(f"# Not {', '.join(candidate.version for candidate in group)}. {reason}")
    if not (report := tried[-1].report):
        raise none_is_clear(tried)
    terminal.answer |= report.to_json()
    for finding in report.findings:
        terminal.say(f"# Warning on {', '.join(finding.targets)}: {finding.message}")
    entry = yaml.safe_dump({"stacks": tried[-1].entry}, sort_keys=False, default_flow_style=None)
    terminal.say(entry.rstrip())
    return 0
