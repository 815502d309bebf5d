"""conda-forge has what no wheel gives: a Python, an nvcc for CUDA 12, and driver libraries."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from smokehouse.errors import Unavailable, tail
from smokehouse.files import cache_folder
from smokehouse.hardware.targets import ARM, X86
from smokehouse.parallel import run_child
from smokehouse.wheels.wheel import CondaPackage, Part

SCRIPT = Path(__file__).with_name("conda_script.py")
SUBDIRS = {X86: "linux-64", ARM: "linux-aarch64"}
_MIRROR = "SMOKEHOUSE_CONDA_CHANNEL"


def channel() -> str:
    import rattler  # It is large, and most stacks have no use for it.

    return rattler.Channel(os.environ.get(_MIRROR) or "conda-forge").base_url.rstrip("/")


def run_script(purpose: str, *arguments: object) -> str:
    done = run_child(
        sys.executable,
        "-P",
        SCRIPT,
        *arguments,
        env=os.environ | {"RATTLER_CACHE_DIR": str(cache_folder() / "conda")},
    )
    if done.returncode:
        reason = done.stderr.rpartition("rattler.exceptions.")[2]
        fix = f"check that conda-forge is in reach and has it, or name a mirror in {_MIRROR}."
        raise Unavailable(f"cannot {purpose}:\n{tail(reason, 8)}", fix)
    return done.stdout


def solve(part: Part, specs: Sequence[str], glibc: str, arch: str) -> list[CondaPackage]:
    """The newest that fit, with all that they depend on."""
    found = json.loads(run_script(f"lock {specs[0]}", "solve", SUBDIRS[arch], glibc, *specs))
    packages = (CondaPackage(part=part, **fields) for fields in found)
    return sorted(packages, key=lambda package: package.name)


def listing(packages: Sequence[CondaPackage]) -> str:
    """As the script reads it."""
    fields = {"part", "subdir", "file", "sha256"}
    return json.dumps([each.model_dump(include=fields) for each in packages], indent=2) + "\n"
