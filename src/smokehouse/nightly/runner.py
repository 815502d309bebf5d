"""Make a runner ready for a job: room on its disk, and a login to the registry."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from smokehouse import actions
from smokehouse.cache import prune
from smokehouse.errors import Unavailable, tail
from smokehouse.nightly import github
from smokehouse.parallel import run_child
from smokehouse.progress import Progress, human_size
from smokehouse.reference import parse_reference
from smokehouse.stored import read_json

# The toolchains on GitHub's Ubuntu image that take the most room, and that no job here uses.
_UNUSED = (
    "/opt/hostedtoolcache/CodeQL",
    "/usr/local/.ghcup",
    "/usr/local/lib/android",
    "/usr/share/dotnet",
    "/usr/share/swift",
)
# Its version decides how the system stage is compressed, and so every digest.
BUILDKIT = (
    "moby/buildkit:v0.29.0@sha256:0039c1d47e8748b5afea56f4e85f14febaf34452bd99d9552d2daa82262b5cc5"
)
_LARGEST_SETTINGS = 2**22
_AMAZON = re.compile(r"\d+\.dkr\.ecr\.([\w-]+)\.amazonaws\.com")


def prepare(progress: Progress) -> None:
    """A runner of the user's own is left as it is."""
    if github.is_hosted():
        subprocess.run(["sudo", "rm", "-rf", *_UNUSED], check=False)
        forget_images()
        # The engine's own builder writes an OCI layout only on the containerd store.
        command = ["docker", "buildx", "create", "--use", f"--driver-opt=image={BUILDKIT}"]
        subprocess.run(command, check=False)
    progress.note(f"{human_size(shutil.disk_usage(Path.cwd()).free)} of disk is free.")


def forget_images() -> None:
    """Between the stacks of one job. Only a hosted runner has nobody else's images."""
    if github.is_hosted():
        for command in (["system", "prune", "--all"], ["buildx", "prune", "--all"]):
            subprocess.run(["docker", *command, "--force"], capture_output=True, check=False)
        prune(0)


def _amazons_password(region: str) -> str:
    """It lasts 12 hours, so none can be stored. The job's identity is traded for one."""
    token = Path(github.variable("RUNNER_TEMP"), "aws-token")
    token.touch(mode=0o600)
    token.write_text(github.identity_token("sts.amazonaws.com"), encoding="utf-8")
    done = run_child(
        "aws",
        "ecr",
        "get-login-password",
        f"--region={region}",
        env=os.environ | {"AWS_WEB_IDENTITY_TOKEN_FILE": str(token)},
    )
    token.unlink()
    if done.returncode:
        fix = "let the role in AWS_ROLE_ARN trust this repository's workflows."
        raise Unavailable(f"Amazon gives no password:\n{tail(done.stderr, 5)}", fix)
    return done.stdout.strip()


def login_for(host: str) -> tuple[str | None, str | None]:
    if password := os.environ.get("REGISTRY_PASSWORD"):
        return github.variable("REGISTRY_USERNAME"), password
    if host == actions.own_registry():  # The workflow's token goes to no other.
        return github.variable("GITHUB_ACTOR"), os.environ.get("GITHUB_TOKEN")
    if (amazon := _AMAZON.fullmatch(host)) and os.environ.get("AWS_ROLE_ARN"):
        return "AWS", _amazons_password(amazon[1])
    return None, None


def _keep_other_logins(usual: Path, own: Path, host: str) -> None:
    """A base may be in another registry. A store that outlasts the job is not taken along."""
    if not usual.is_file() or usual == own:
        return
    settings: Any = read_json(usual, _LARGEST_SETTINGS, "mend the runner's Docker settings.")
    helpers = dict(settings.get("credHelpers", {}))
    if store := settings.pop("credsStore", None):
        helpers = dict.fromkeys(settings.get("auths", {}), store) | helpers
    is_other = {name: helper for name, helper in helpers.items() if host not in name}
    settings.pop("currentContext", None)
    own.touch(mode=0o600)
    own.write_text(json.dumps(settings | {"credHelpers": is_other}), encoding="utf-8")


def log_in(repository: str, progress: Progress) -> None:
    """Into a Docker configuration that ends with the job, so the runner's own is not touched."""
    host = parse_reference(repository).host or "docker.io"
    user, password = login_for(host)
    if not password:
        progress.note(f"No REGISTRY_PASSWORD is set, so {host} gets the runner's own login.")
        return
    usual = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    own = Path(github.variable("RUNNER_TEMP"), "docker")
    own.mkdir(mode=0o700, exist_ok=True)
    for name in ("cli-plugins", "certs.d"):
        if (usual / name).is_dir() and not (own / name).exists():
            (own / name).symlink_to((usual / name).resolve())
    _keep_other_logins(usual / "config.json", own / "config.json", host)
    done = run_child(
        "docker",
        f"--config={own}",
        "login",
        f"--username={user}",
        "--password-stdin",
        host,
        input=password,
    )
    if done.returncode:
        fix = "check the secrets REGISTRY_USERNAME and REGISTRY_PASSWORD."
        raise Unavailable(f"cannot log in to {host}:\n{tail(done.stderr, 5)}", fix)
    github.set_for_later_steps("DOCKER_CONFIG", str(own))
