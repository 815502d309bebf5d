"""What a job reads from GitHub Actions, and writes to it."""

import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

import requests

from smokehouse.errors import BadInput, Unavailable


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


def _call(method: str, address: str, body: object = None) -> requests.Response:
    headers = {"Authorization": f"Bearer {variable('GITHUB_TOKEN')}"}
    try:
        response = requests.request(method, address, json=body, headers=headers, timeout=30)
        response.raise_for_status()
    except requests.RequestException as error:
        fix = "give the job the permission `actions: write`, and try again."
        raise Unavailable(f"GitHub's API fails: {error}", fix) from None
    return response


def _stranded_jobs(run: str, patience: timedelta) -> list[str]:
    """The names of a run's unfinished smoke jobs, if no runner has taken any of them in time."""
    jobs: list[dict[str, str]] = []
    page: str | None = f"{run}/jobs?filter=latest&per_page=100"
    while page:
        response = _call("GET", page)
        jobs += response.json()["jobs"]
        page = response.links.get("next", {}).get("url")
    left = [
        job for job in jobs if job["name"].startswith("smoke ") and job["status"] != "completed"
    ]
    for job in left:
        waited = datetime.now(UTC) - datetime.fromisoformat(job["created_at"])
        if job["status"] != "queued" or waited < patience:
            return []
    return [job["name"] for job in left]


def end_overdue_nights(patience: timedelta) -> Iterator[str]:
    """Yields a sentence for each. A job's own timeout does not count its time in the queue."""
    actions = f"{variable('GITHUB_API_URL')}/repos/{variable('GITHUB_REPOSITORY')}/actions"
    workflow, branch = f"{actions}/workflows/nightly.yml", variable("GITHUB_REF_NAME")
    newest = _call("GET", f"{workflow}/runs?{urlencode({'branch': branch})}").json()
    for run in newest["workflow_runs"]:
        address = f"{actions}/runs/{run['id']}"
        if run["status"] != "completed" and (names := _stranded_jobs(address, patience)):
            gate = {"ref": branch, "inputs": {"judge": str(run["id"])}}
            _call("POST", f"{workflow}/dispatches", gate)
            _call("POST", f"{address}/cancel")
            yield f"No runner took {'; '.join(names)}. Run {run['id']} is judged without that."
