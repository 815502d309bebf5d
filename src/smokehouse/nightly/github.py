"""What a job reads from GitHub Actions, and writes to it."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import requests

from smokehouse.errors import BadInput, Unavailable
from smokehouse.progress import Progress

POLL_SECONDS = 60  # A workflow's token may make 1,000 requests an hour.


def variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise BadInput(f"{name} is not set.", "run this as a step of the nightly workflow.")
    return value


def is_hosted() -> bool:
    """On a machine that GitHub throws away after the job."""
    return os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted"


def _append(file_variable: str, text: Callable[[], str]) -> None:
    if path := os.environ.get(file_variable):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(text())


def add_to_summary(markdown: Callable[[], str]) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def notice(line: str) -> str:
    """A line that GitHub also shows on the run's own page."""
    return f"::notice::{line}" if os.environ.get("GITHUB_ACTIONS") else line


def identity_token(audience: str) -> str:
    """The job's own, which takes the permission `id-token: write`."""
    headers = {"Authorization": f"Bearer {variable('ACTIONS_ID_TOKEN_REQUEST_TOKEN')}"}
    address = variable("ACTIONS_ID_TOKEN_REQUEST_URL")
    try:
        answer = requests.get(address, params={"audience": audience}, headers=headers, timeout=30)
        answer.raise_for_status()
        return str(answer.json()["value"])
    except requests.RequestException as error:
        raise Unavailable(f"GitHub gives no identity token: {error}", "try again.") from None


def set_output(name: str, line: str) -> None:
    _append("GITHUB_OUTPUT", lambda: f"{name}={line}\n")


def set_for_later_steps(name: str, line: str) -> None:
    _append("GITHUB_ENV", lambda: f"{name}={line}\n")


def _jobs_named(prefix: str) -> dict[str, str]:
    """The status of each such job of this run, by its name."""
    run = f"repos/{variable('GITHUB_REPOSITORY')}/actions/runs/{variable('GITHUB_RUN_ID')}"
    page: str | None = f"{variable('GITHUB_API_URL')}/{run}/jobs?filter=latest&per_page=100"
    headers, jobs = {"Authorization": f"Bearer {variable('GITHUB_TOKEN')}"}, []
    while page:
        response = requests.get(page, headers=headers, timeout=30)
        response.raise_for_status()
        jobs += response.json()["jobs"]
        page = response.links.get("next", {}).get("url")
    return {job["name"]: job["status"] for job in jobs if job["name"].startswith(prefix)}


def wait_for_jobs(prefix: str, count: int, seconds: float, progress: Progress) -> None:
    """`needs` would wait a day for a runner that is offline, since no timeout counts the queue."""
    deadline, late = time.monotonic() + seconds, "GitHub never said which"
    while True:
        try:
            jobs = _jobs_named(prefix)
            waiting = [
                f"{name} ({status})" for name, status in jobs.items() if status != "completed"
            ]
            if not waiting and len(jobs) >= count:
                return
            late = ", ".join(waiting) or f"{count - len(jobs)} never started"
        except requests.RequestException as error:
            progress.note(f"GitHub did not list the jobs: {error}")
        if (left := deadline - time.monotonic()) <= 0:
            progress.note(f"The deadline has passed. Going on without these jobs: {late}.")
            return
        time.sleep(min(POLL_SECONDS, left))
