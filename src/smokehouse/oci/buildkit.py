"""Reproducible builds with BuildKit, through the docker command: the SDK cannot drive it."""

import csv
import io
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from smokehouse.errors import Broken, SmokehouseError, Unavailable, tail
from smokehouse.hardware.systems import numbers
from smokehouse.hardware.targets import OCI_ARCHES
from smokehouse.oci.engine import EMULATE, Engine
from smokehouse.oci.layout import EPOCH, Image
from smokehouse.parallel import run_child

OLDEST_BUILDKIT = (0, 13)  # the first that rewrites timestamps
OLDEST_ENGINE = (26, 0)  # the first that holds it
# The fastest level, since compressing is most of a build and BuildKit does it twice.
_OUTPUT = ("type=oci", "tar=false", "rewrite-timestamp=true", "compression-level=1")
_INFRASTRUCTURE = {
    r"no space left on device": "free some disk; `docker builder prune` often frees the most.",
    r"failed to resolve source metadata|pull access denied|failed to do request": (
        "check that the engine can pull the base, or name a copy of it with --base."
    ),
    r"Failed to fetch|Temporary failure resolving|does not have a Release file": (
        "check that builds can reach Debian's snapshots, or name a mirror with --apt-mirror. "
        "An engine with no bridge needs --network host."
    ),
    r"Killed signal terminated": "give the engine more memory, or set MAX_JOBS in `source: env:`.",
    r"exec format error": EMULATE,
    r"network bridge not found": "this engine has no bridge: pass --network host.",
    r"rpc error|error reading from server|Cannot connect to": "check the engine, and try again.",
}


@dataclass(frozen=True)
class Request:
    context: Path
    named_contexts: Mapping[str, Path]
    arguments: Mapping[str, str]
    secrets: Mapping[str, Path]
    network: str | None
    no_cache: bool
    arch: str


def check_builder(engine: Engine) -> None:
    if not shutil.which("docker"):
        raise Unavailable("there is no `docker` command on PATH.", "install Docker's client.")
    done = run_child("docker", "buildx", "inspect", "--bootstrap")
    if done.returncode:
        fix = "install Docker's buildx plugin, version 0.13 or later."
        raise Unavailable(f"`docker buildx` does not work:\n{tail(done.stderr, 5)}", fix)
    check_builder_report(done.stdout, engine.version, engine.has_containerd_store)


def check_builder_report(report: str, engine_version: str, has_containerd_store: bool) -> None:
    """Judge what `docker buildx inspect` printed."""
    own_builder = "run `docker buildx create --use`, which starts a builder of its own."
    if re.search(r"^Driver:\s+docker$", report, re.M):
        # Distributions build the engine's BuildKit with no version number.
        if numbers(engine_version)[:2] < OLDEST_ENGINE:
            message = f"Docker {engine_version} cannot build reproducibly."
            raise Unavailable(message, f"upgrade to Docker 26 or later, or {own_builder}")
        if not has_containerd_store:
            message = "this engine's own builder cannot write an OCI layout."
            raise Unavailable(message, f"turn on the containerd image store, or {own_builder}")
    found = re.search(r"^BuildKit(?: version)?:\s+(\S+)", report, re.M | re.I)
    if found and (0, 0) < numbers(found[1])[:2] < OLDEST_BUILDKIT:
        message = f"BuildKit {found[1]} cannot build reproducibly; that takes 0.13."
        raise Unavailable(message, own_builder)


def _fields(*fields: str) -> str:
    """buildx reads these options as CSV, and a path may hold a comma."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()


def build(request: Request, layout: Path, stage: str | None = None) -> Image:
    _run(request, stage, _fields(*_OUTPUT, f"dest={layout}"))
    return Image.only_in(layout)


def build_files(request: Request, stage: str, folder: Path) -> None:
    _run(request, stage, _fields("type=local", f"dest={folder}"))


def _run(request: Request, stage: str | None, output: str) -> None:
    command = ["docker", "buildx", "build", "--progress=plain"]
    command.append(f"--platform=linux/{OCI_ARCHES[request.arch]}")
    command += ["--provenance=false", "--sbom=false", f"--output={output}"]
    command += [f"--target={stage}"] if stage else []
    command += [f"--build-context={name}={path}" for name, path in request.named_contexts.items()]
    arguments = {**request.arguments, "SOURCE_DATE_EPOCH": str(EPOCH)}
    command += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    command += [f"--secret={_fields(f'id={n}', f'src={p}')}" for n, p in request.secrets.items()]
    if request.network == "host":
        command.append("--allow=network.host")
    if request.network:
        command.append(f"--network={request.network}")
    if request.no_cache:
        command.append("--no-cache")
    done = run_child(*command, str(request.context))
    if done.returncode:
        raise _failure(done.stderr)


def _failure(log: str) -> SmokehouseError:
    message = f"the build failed:\n{tail(log, 40)}"
    for pattern, fix in _INFRASTRUCTURE.items():
        if re.search(pattern, message, re.I):
            return Unavailable(message, fix)
    fix = "correct the stack's `apt`, `base`, `source` or `template`, as the output shows."
    return Broken(message, fix)
