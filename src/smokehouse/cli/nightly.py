import argparse
import json
import time
from collections.abc import Iterator
from datetime import timedelta

from smokehouse.cli.main import dispatch
from smokehouse.cli.options import seconds
from smokehouse.cli.terminal import Terminal, worst
from smokehouse.errors import BadInput, SmokehouseError
from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.stack import Matrix
from smokehouse.nightly import github, runner
from smokehouse.nightly.jobs import commands_of_job, plan_of, skipped_stacks
from smokehouse.release.publish import Publisher

_STEPS = {
    "plan": "list the jobs",
    "login": "log in to the registry, for this job alone",
    "prepare": "give a hosted runner room on its disk, and a builder",
    "build": "audit, build and push a job's stacks",
    "smoke": "smoke a job's cells by digest",
    "canary": "try a job's stacks as of today",
    "overdue": "end a night that waits for a runner, and start its gate",
    "carry": "exchange failures with the registry",
    "release": "release the night's stacks, or make them candidates",
    "scan": "scan what is released, if the matrix has `vulnerabilities`",
}


def configure(parser: argparse.ArgumentParser) -> None:
    text = "; ".join(f"{name}: {summary}" for name, summary in _STEPS.items())
    parser.add_argument("step", choices=_STEPS, metavar="STEP", help=text)
    parser.add_argument("--job", type=int, metavar="N", help="its number in the plan")
    text = "how long `smoke` may take, or `overdue` lets a job wait for its runner"
    parser.add_argument("--minutes", type=seconds, default=180, help=text)


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix = read_matrix(options.matrix)
    if options.step in ("build", "smoke", "canary", "release", "scan"):
        return worst(_run_job(options, matrix, terminal))
    if options.step == "plan":
        _plan(matrix, terminal)
    elif options.step == "prepare":
        runner.prepare(terminal)
    elif options.step == "login":
        runner.log_in(matrix.repository(), terminal)
    elif options.step == "overdue":
        for sentence in github.end_overdue_nights(timedelta(minutes=options.minutes)):
            terminal.say(github.notice(sentence))
    else:
        publisher = Publisher(matrix.repository(), dry_run=False)
        for stack in matrix.stacks:
            publisher.exchange_failures(stack)
    return 0


def _plan(matrix: Matrix, terminal: Terminal) -> None:
    terminal.say(f"Images go to {matrix.repository()}.")
    terminal.answer["skipped"] = skipped = skipped_stacks(matrix)
    for stack, reason in skipped.items():
        terminal.say(github.notice(f"{stack} is skipped: {reason}"))
    plan = plan_of(matrix, skipped)
    if not plan["build"]:
        raise BadInput("there is no stack that a night could build.", "see above.", matrix.file)
    for kind, jobs in plan.items():
        terminal.answer[kind] = jobs
        github.set_output(kind, json.dumps(jobs))
        for job in jobs:
            terminal.say(f"{kind} {job['number']}: {job['title']} [{', '.join(job['runner'])}]")


def _run_job(options: argparse.Namespace, matrix: Matrix, terminal: Terminal) -> Iterator[int]:
    """One stack's failure does not stop the job's others."""
    ends_at = time.time() + 60 * options.minutes
    for prepare in commands_of_job(matrix, options.step, options.job, ends_at, terminal):
        try:
            yield dispatch([*prepare(), f"--matrix={matrix.file}"], terminal)
        except SmokehouseError as error:
            yield terminal.error(error)
