"""Wheels installed as they are, conflicts and all, into an environment that is kept."""

import json
import os
import platform
import re
import shutil
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from isal import isal_zlib
from uv import find_uv_bin

from smokehouse.errors import Broken, Unavailable, tail
from smokehouse.facts.extract import installed_path
from smokehouse.files import (
    cache_folder,
    checksum_of,
    chunks_of,
    code_version,
    scratch_folder,
    write_bytes,
    write_text,
)
from smokehouse.image.disk import check_disk_for_environment
from smokehouse.parallel import if_killed, run_child
from smokehouse.portable.edits import edited
from smokehouse.progress import Progress
from smokehouse.pythons import with_pythons
from smokehouse.verbose import cache_hit
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch_all, stored_path
from smokehouse.wheels.wheel import Wheel

_MANIFEST = "manifest.json"  # written last
_NOT_AS_IN_THE_WHEEL = re.compile(r"[^/]+\.(data|dist-info)/")


def identity_of(wheels: Sequence[Wheel], python: str) -> str:
    recipe = code_version("image/scripts/cuda-home.sh", "run/install.py")
    return checksum_of(python, [(wheel.sha256, wheel.patched) for wheel in wheels], recipe)[:32]


def install(
    wheels: Sequence[Wheel],
    python: str,
    catalog: Catalog,
    progress: Progress,
    folder: Path | None = None,
    check_disk: bool = True,
) -> Path:
    """Gives the environment. Where two wheels write one path, the later wins."""
    _check_machine(wheels, catalog.arch)
    identity = identity_of(wheels, python)
    folder = folder or cache_folder() / "environments" / identity

    def make(until_it_ends: int) -> list[Path]:
        _create_venv(folder / "venv", python)
        if check_disk:
            check_disk_for_environment(wheels)
        fetch_all(wheels, catalog, progress)
        packages, unpacked = site_packages(folder / "venv", python), cache_folder() / "unpacked"
        with FileLock(cache_folder() / "unpacked.lock"):
            try:
                files = _link_all(wheels, packages, unpacked, progress, until_it_ends)
            except (Broken, Unavailable):  # The files that environments share may be damaged.
                shutil.rmtree(unpacked, ignore_errors=True)
                shutil.rmtree(folder / "venv")
                _create_venv(folder / "venv", python)
                files = _link_all(wheels, packages, unpacked, progress, until_it_ends)
        return [*files, *_patch(wheels, packages), folder / "venv/bin/python"]

    keep(folder, identity, make)
    return folder / "venv"


def site_packages(venv: Path, python: str) -> Path:
    return venv / f"lib/python{python}/site-packages"


def _state(identity: str, files: Sequence[str]) -> str:
    return checksum_of(identity, [(s.st_size, s.st_mtime_ns) for s in map(os.stat, files)])


def keep(folder: Path, identity: str, make: Callable[[int], list[Path]]) -> None:
    """Makes the folder, unless each file that `make` gave the last time is as it was then."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            state, files = json.loads((folder / _MANIFEST).read_bytes())
            if state == _state(identity, files):
                cache_hit(f"the environment {folder.name}")
                os.utime(folder)  # `cache prune` goes by the last use
                return
        shutil.rmtree(folder, ignore_errors=True)
        with scratch_folder(), if_killed("rm", "-rf", folder) as until_it_ends:
            try:
                files = list(map(str, make(until_it_ends)))
                write_text(folder / _MANIFEST, json.dumps([_state(identity, files), files]))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise


def _check_machine(wheels: Sequence[Wheel], arch: str) -> None:
    library, version = platform.libc_ver()
    fix = f"use an image, with a Docker engine, or a recent Linux on {arch}."
    if (platform.system(), platform.machine(), library) != ("Linux", arch, "glibc"):
        raise Unavailable(f"without an image, this stack needs Linux on {arch}, with glibc.", fix)
    for wheel in wheels:
        minors = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", wheel.file)]
        if min(minors, default=0) > int(version.split(".")[1]):
            raise Unavailable(f"this machine's glibc {version} is too old for {wheel.file}.", fix)


def _create_venv(folder: Path, python: str) -> None:
    command = [find_uv_bin(), "venv", "--no-project", "--no-config", f"--python=cpython{python}"]
    done = run_child(*command, folder, env=with_pythons(python))
    if done.returncode:
        message = f"uv can neither find nor get Python {python}:\n{tail(done.stderr, 5)}"
        raise Unavailable(message, f"put python{python} on PATH.")


def _link_all(
    wheels: Sequence[Wheel], packages: Path, unpacked: Path, progress: Progress, until_it_ends: int
) -> list[Path]:
    """Files are linked from uv's cache, so environments that share a wheel share its disk."""
    command = [find_uv_bin(), "pip", "install", "--quiet", "--offline", "--no-config", "--no-deps"]
    command += [f"--python={packages.parents[2]}/bin/python", f"--cache-dir={unpacked}"]
    files: dict[Path, None] = {}
    with progress.step(f"Installing {len(wheels)} wheels", sum(w.size for w in wheels)) as advance:
        for wheel in wheels:
            done = run_child(
                *command,
                "--link-mode=hardlink",
                stored_path(wheel),
                env={"HOME": str(packages)},
                pass_fds=[until_it_ends],
            )
            if done.returncode:
                message = f"{wheel.file} does not install:\n{tail(done.stderr)}"
                if done.returncode < 0 or re.search(r"\(os error \d+\)", done.stderr):  # an errno
                    raise Unavailable(message, "mend what it names, and try again.")
                raise Broken(message, "pin another build of the wheel that is named.")
            files |= dict.fromkeys(_verified_files(wheel, packages))
            advance(wheel.size)
    return list(files)


def _verified_files(wheel: Wheel, packages: Path) -> list[Path]:
    with zipfile.ZipFile(stored_path(wheel)) as archive:
        wanted = {installed_path(each.filename): each.CRC for each in archive.infolist()}
    files = []
    for name, crc in wanted.items():
        if name.endswith("/") or _NOT_AS_IN_THE_WHEEL.match(name) or "__pycache__" in name:
            continue
        found = 0
        for chunk in chunks_of(packages / name) if (packages / name).is_file() else [b"absent"]:
            found = isal_zlib.crc32(chunk, found)
        if found != crc:
            raise Unavailable(f"{name} is not as {wheel.file} has it.", "check the cache's disk.")
        files.append(packages / name)
    return files


def _patch(wheels: Sequence[Wheel], packages: Path) -> list[Path]:
    """Each file is replaced, and not written to, since other environments share it."""
    files = [file for wheel in wheels if wheel.patched for file in wheel.patched.files]
    for file in files:
        path = packages / file.path
        write_bytes(path, edited(path.read_bytes() if path.exists() else b"", file.edits))
    return [packages / file.path for file in files]
