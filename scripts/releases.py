"""This tree and the last release, side by side, each with a cache that has compiled nothing."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from uv import find_uv_bin

from smokehouse.files import cache_folder, scratch_folder

LAST_RELEASE = "2aee6c1"
# With your own cache. Environments and their files cannot be shared: they hold the cache's path.
_SHARED = ("wheels", "facts", "layers", "uv")


class Version(NamedTuple):
    name: str
    python: str
    cache: Path

    def forget(self, part):
        shutil.rmtree(self.cache / part, ignore_errors=True)


def _installed_release(folder):
    source, python = folder / "source", folder / "venv/bin/python"
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    uv = find_uv_bin()
    subprocess.run([uv, "venv", "-q", f"--python={sys.executable}", folder / "venv"], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--system-certs", "-p", python, source], check=True)
    return str(python)


def _new_cache(folder):
    folder.mkdir()
    (folder / ".made-by-smokehouse").touch()
    for part in _SHARED:
        (cache_folder() / part).mkdir(exist_ok=True)
        (folder / part).symlink_to(cache_folder() / part)
    return folder


@contextlib.contextmanager
def both_versions():
    with scratch_folder() as work:
        yield (
            Version(LAST_RELEASE, _installed_release(work), _new_cache(work / "earlier")),
            Version("this tree", sys.executable, _new_cache(work / "current")),
        )
