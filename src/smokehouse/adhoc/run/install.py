"""Pins installed as they are, conflicts and all, into an environment that is kept."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from smokehouse.adhoc.run.sites import EnvironmentSite, inventory_of, toolkit_of_this_machine
from smokehouse.adhoc.run.toolkit import RUNTIME, has_whole_toolkit, release_of, toolkit_to_lend
from smokehouse.files import cache_folder, checksum_of, code_version, scratch_folder
from smokehouse.hardware.systems import numbers
from smokehouse.image.contents import toolkit_in
from smokehouse.image.disk import check_disk_for_environment
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.smoke.host import assemble_toolkit, check_machine, create_venv, failure_to_install
from smokehouse.verbose import cache_hit
from smokehouse.watchdog import if_killed
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch_all, stored_path
from smokehouse.wheels.wheel import Wheel

_WHOLE = "whole"  # made last


def environment_with(
    wheels: Sequence[Wheel], stack: Stack, catalog: Catalog, progress: Progress
) -> EnvironmentSite:
    check_machine(wheels, "run it on a newer x86-64 Linux, or give --image.")
    folder = _kept(wheels, stack.python, catalog, progress)
    toolkit: Path | None
    if has_whole_toolkit(wheels):
        toolkit, origin = folder / "cuda", "was made from the stack's own nvcc wheels"
    elif lent := toolkit_to_lend(wheels, stack, catalog):
        toolkit = _kept(lent, stack.python, catalog, progress) / "cuda"
        origin = "was made from NVIDIA's wheels, since the stack has no whole toolkit"
    else:
        toolkit, origin = toolkit_of_this_machine(), ""
    inventory = inventory_of(folder / "venv", toolkit)
    runtime = release_of(wheels, RUNTIME)[:1]
    if toolkit and runtime and numbers(inventory.compilers.get("nvcc", ""))[:1] != runtime:
        toolkit = None  # Another CUDA's nvcc would fail in ways that production need not.
        inventory = inventory_of(folder / "venv", None)
    return EnvironmentSite(folder / "venv", folder.name, inventory, toolkit, True, origin)


def _kept(wheels: Sequence[Wheel], python: str, catalog: Catalog, progress: Progress) -> Path:
    recipe = code_version("image/scripts/cuda-home.sh", "adhoc/run/install.py")
    key = checksum_of(python, sorted(wheel.sha256 for wheel in wheels), recipe)[:32]
    folder = cache_folder() / "environments" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        # Its Python is a link, to one that may have been removed since.
        if (folder / _WHOLE).exists() and (folder / "venv/bin/python").exists():
            cache_hit(f"the environment {key}")
        else:
            _make(folder, wheels, python, catalog, progress)
    os.utime(folder)  # `cache prune` goes by the last use
    return folder


def _make(
    folder: Path, wheels: Sequence[Wheel], python: str, catalog: Catalog, progress: Progress
) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with scratch_folder() as work, if_killed("rm", "-rf", folder, work) as until_it_ends:
        try:
            create_venv(folder / "venv", python)
            check_disk_for_environment(wheels)
            fetch_all(wheels, catalog, progress)
            size = sum(wheel.size for wheel in wheels)
            with progress.step(f"Installing {len(wheels)} wheels", size) as advance:
                # One at a time, so that where two write one path, the same one always wins.
                for wheel in sorted(wheels, key=lambda wheel: wheel.name):
                    _install(wheel, folder / "venv", work, until_it_ends)
                    advance(wheel.size)
            _add_toolkit(folder, wheels, python)
            (folder / _WHOLE).touch()
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def _install(wheel: Wheel, venv: Path, work: Path, until_it_ends: int) -> None:
    """Files are linked from uv's cache, so environments that share a wheel share its disk."""
    command = [find_uv_bin(), "pip", "install", "--quiet", "--offline", "--no-config", "--no-deps"]
    command += [f"--python={venv}/bin/python", f"--cache-dir={cache_folder() / 'unpacked'}"]
    done = subprocess.run(
        [*command, "--link-mode=hardlink", stored_path(wheel)],
        env={"HOME": str(work)},
        capture_output=True,
        errors="replace",
        pass_fds=[until_it_ends],
    )
    if done.returncode:
        raise failure_to_install(wheel.file, done.stderr)


def _add_toolkit(folder: Path, wheels: Sequence[Wheel], python: str) -> None:
    toolkit = toolkit_in({wheel.name: wheel.version for wheel in wheels}, python, f"{folder}/venv")
    if toolkit and has_whole_toolkit(wheels):
        assemble_toolkit(folder / "cuda", Path(toolkit.folder), toolkit.libraries)
