"""What GitHub Actions tells a job of itself. Anywhere else there is nothing to tell."""

import os
from urllib.parse import urlsplit


def _server() -> str | None:
    is_job = os.environ.get("GITHUB_ACTIONS") == "true" and "GITHUB_REPOSITORY" in os.environ
    return os.environ.get("GITHUB_SERVER_URL") if is_job else None


def own_registry() -> str:
    """The one that the workflow's token is for."""
    host = urlsplit(_server() or "").netloc
    return "ghcr.io" if host in ("", "github.com") else f"containers.{host}"


def own_repository() -> str | None:
    """Where the images go when the matrix names no registry."""
    return _server() and f"{own_registry()}/{os.environ['GITHUB_REPOSITORY'].lower()}"


def workflow_identity() -> str | None:
    """As in the certificate that a job is given for signing."""
    return _server() and f"{_server()}/{os.environ.get('GITHUB_WORKFLOW_REF')}"


def this_run() -> dict[str, str]:
    if not (identity := workflow_identity()):
        return {}
    repository = f"{_server()}/{os.environ['GITHUB_REPOSITORY']}"
    return {
        "builder": identity,
        "repository": repository,
        "commit": os.environ.get("GITHUB_SHA", ""),
        "run": f"{repository}/actions/runs/{os.environ.get('GITHUB_RUN_ID')}",
    }
