import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from smokehouse.cli.main import dispatch
from smokehouse.cli.options import seconds
from smokehouse.cli.terminal import Terminal, worst
from smokehouse.errors import SmokehouseError
from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.stack import Matrix
from smokehouse.nightly import github, runner
from smokehouse.nightly.carry import carry_failures
from smokehouse.nightly.jobs import plan_of, smoke_jobs

_STEPS = {
    "plan": "list the jobs",
    "login": "log in to the registry, for this job alone",
    "prepare": "give a hosted runner room on its disk, and a builder",
    "build": "audit, build and push a job's stacks",
    "smoke": "smoke a job's cells by digest",
    "canary": "try a job's stacks as of today",
    "wait": "wait for the smoke jobs, until a deadline",
    "carry": "exchange failures with earlier nights",
}


def configure(parser: argparse.ArgumentParser) -> None:
    text = "; ".join(f"{name}: {summary}" for name, summary in _STEPS.items())
    parser.add_argument("step", choices=_STEPS, metavar="STEP", help=text)
    parser.add_argument("--job", type=int, metavar="N", help="its number in the plan")
    parser.add_argument("--minutes", type=seconds, default=180, help="the deadline of `wait`")
    parser.add_argument("--folder", type=Path, default=Path("carried"), help="that of `carry`")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix = read_matrix(options.matrix)
    if options.step in ("build", "smoke", "canary"):
        return worst(_run_job(options, matrix, terminal))
    if options.step == "plan":
        matrix.repository()  # Without one, every later job would fail for the same reason.
        for kind, jobs in plan_of(matrix).items():
            terminal.answer[kind] = jobs
            github.set_output(kind, json.dumps(jobs))
            for job in jobs:
                terminal.say(f"{kind} {job['number']}: {job['title']} [{', '.join(job['runner'])}]")
    elif options.step == "prepare":
        runner.prepare(terminal)
    elif options.step == "login":
        runner.log_in(matrix.repository(), terminal)
    elif options.step == "wait":
        with terminal.step("Waiting for the smoke jobs"):
            github.wait_for_jobs("smoke ", len(smoke_jobs(matrix)), 60 * options.minutes, terminal)
    else:
        terminal.say(f"{carry_failures(matrix, options.folder)} results with failures are kept.")
    return 0


def _run_job(options: argparse.Namespace, matrix: Matrix, terminal: Terminal) -> Iterator[int]:
    """One stack's failure does not stop the job's others."""
    # Imported here, so that the other steps do not wait for the docker SDK.
    from smokehouse.nightly.steps import commands_of_job

    for prepare in commands_of_job(matrix, options.step, options.job):
        try:
            yield dispatch([*prepare(), f"--matrix={matrix.file}"], terminal)
        except SmokehouseError as error:
            yield terminal.error(error)
