"""prepare_python.py PREFIX UID: make the image's environments, and its standard library's bytecode.

PREFIX gets the locked packages, and is root's. `pip install` in a derived image goes to ADDED,
which the image's user owns. pip sees the locked packages from there, and hides one that it
upgrades.
"""

from __future__ import annotations

import os
import shutil
import struct
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from bytecode import BATCH, cache_path, write_bytecode

ADDED, PIP = Path("/opt/added"), Path("/opt/pip")
LIBRARY = Path(sysconfig.get_path("stdlib"))
PYTHON = "{}.{}".format(*sys.version_info)
_NEVER_IMPORTED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}


def has_bytecode(source: Path) -> bool:
    path = Path(cache_path(str(source), PYTHON))
    if not path.is_file():
        return False
    flags, time = struct.unpack_from("<4xII", path.read_bytes())
    return bool(flags or time == int(source.stat().st_mtime))


def compile_library() -> None:
    """Docker's Python images have none, so on a read-only root each start would compile it."""
    sources = [
        source
        for source in sorted(LIBRARY.rglob("*.py"))
        if _NEVER_IMPORTED.isdisjoint(source.relative_to(LIBRARY).parts)
        if not (source.is_symlink() or has_bytecode(source))
    ]
    for at in range(0, len(sources), BATCH):
        write_bytecode(sources[at : at + BATCH])


def add_pip(prefix: Path) -> None:
    """The one that came with this Python. Without its metadata, it is no package of the stack."""
    folders = (LIBRARY / "ensurepip/_bundled", sysconfig.get_config_var("WHEEL_PKG_DIR") or "-")
    wheels = [wheel for folder in folders for wheel in sorted(Path(folder).glob("pip-*.whl"))]
    for wheel in wheels[:1]:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(PIP, [name for name in archive.namelist() if name[:4] == "pip/"])
        for name in ("pip", "pip3"):
            (ADDED / "bin" / name).write_text(f'#!/bin/sh\nexec {prefix}/bin/python -m pip "$@"\n')
            (ADDED / "bin" / name).chmod(0o755)


def main(prefix: Path, user: int) -> None:
    os.umask(0o022)
    locked, added = (each / f"lib/python{PYTHON}/site-packages" for each in (prefix, ADDED))
    for folder in (prefix, ADDED):
        venv.create(folder, symlinks=True)
    shutil.copyfile(Path(__file__).with_name("smokehouse_site.py"), locked / "smokehouse_site.py")
    (locked / "smokehouse.pth").write_text(f"{PIP}\nimport smokehouse_site\n")
    (added / "locked.pth").write_text(f"import site; site.addsitedir({str(locked)!r})\n")
    add_pip(prefix)
    for path in (ADDED, *ADDED.rglob("*")):
        os.chown(path, user, user, follow_symlinks=False)
    compile_library()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
