"""All that asks rattler, the library of conda. It is run as a script, here or in a Dockerfile.

conda_script.py solve SUBDIR GLIBC SPEC...  prints the packages that the specifications need
conda_script.py unpack LIST FILES ROOT      makes ROOT/<part>, and downloads what FILES lacks
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import rattler

CHANNEL = rattler.Channel(os.environ.get("SMOKEHOUSE_CONDA_CHANNEL") or "conda-forge")
EPOCH = 315532800
# Records that hold a time, bytecode that would be stale, and what no server uses.
LEFT_OUT = (
    *("conda-meta", "CACHEDIR.TAG", ".guard", "**/__pycache__", "man", "share/man", "share/doc"),
    *("**/libnvptxcompiler_static.a", "**/libcudadebugger.so*"),
)


async def solve(subdir: str, glibc: str, *specs: str) -> None:
    build = rattler.BuildString("0")
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version in (("__glibc", glibc), ("__linux", "5"), ("__unix", "0"))
    ]
    records = await rattler.solve(
        [CHANNEL],
        specs,
        gateway=rattler.Gateway(cache_dir=Path(os.environ["RATTLER_CACHE_DIR"])),
        platforms=[rattler.Subdir(subdir), "noarch"],
        virtual_packages=system,
    )
    packages = [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "file": record.file_name,
            "sha256": (record.sha256 or b"").hex(),
            "size": record.size,
            "subdir": record.subdir,
            "license": record.license,
        }
        for record in records
    ]
    print(json.dumps(packages), flush=True)


def verified_file(package: dict[str, Any], files: Path) -> Path:
    path = Path(files, package["file"])
    if not path.exists():
        files.mkdir(exist_ok=True)
        address = f"{CHANNEL.base_url.rstrip('/')}/{package['subdir']}/{package['file']}"
        urllib.request.urlretrieve(address, path)
    if hashlib.sha256(path.read_bytes()).hexdigest() != package["sha256"]:
        sys.exit(f"{path.name} is not the locked file.")
    return path


async def install(paths: list[Path], folder: Path) -> None:
    records = [await rattler.RepoDataRecord.from_package_archive(path) for path in paths]
    subdir = min(record.subdir for record in records)  # linux-… comes before noarch
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        await rattler.install(
            records,
            folder,
            Path(cache),
            platform=rattler.Subdir(subdir),
            execute_link_scripts=False,
            show_progress=False,
            alternative_target_prefix=f"/opt/{folder.name}",
        )
        for record in records:
            name = f"{record.name.normalized}-{record.version}-{record.build}"
            for licenses in Path(cache).glob(f"{name}*/info/licenses"):
                shutil.copytree(licenses, folder / "licenses" / record.name.normalized)


def tidy(folder: Path) -> None:
    """Leave nothing that tells of the machine, its umask or the time."""
    for path in [path for pattern in LEFT_OUT for path in folder.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
        os.utime(path, (EPOCH, EPOCH), follow_symlinks=False)


async def unpack(listing: str, files: str, root: str) -> None:
    parts: dict[str, list[Path]] = {}
    for package in json.loads(Path(listing).read_bytes()):
        parts.setdefault(package["part"], []).append(verified_file(package, Path(files)))
    Path(root).mkdir(exist_ok=True)
    for part, paths in parts.items():
        await install(paths, Path(root, part))
        tidy(Path(root, part))


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    asyncio.run(solve(*arguments) if command == "solve" else unpack(*arguments))
    # rattler's threads outlive their work, and can crash a Python that is shutting down.
    os._exit(0)
