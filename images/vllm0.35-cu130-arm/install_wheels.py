"""Install wheels into this Python's environment, so that the same wheels give the same bytes."""

from __future__ import annotations

import argparse
import base64
import csv
import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bytecode import BATCH, write_bytecode

PACKAGES = Path(sysconfig.get_path("purelib"))
INSTALLER = b"smokehouse\n"


def install(uv: str, wheel: Path, sha256: str) -> list[str]:
    """Returns the files that the wheel brought. One that was just built has no hash to check."""
    before = set(PACKAGES.glob("*.dist-info"))
    requirement = f"{wheel.name.partition('-')[0]} @ {wheel.as_uri()}"
    # The cache is beside the environment, so that files are linked into it and not copied.
    with tempfile.TemporaryDirectory(dir=sys.prefix) as cache:
        command = [uv, "pip", "install", "--quiet", "--offline", "--no-config", "--no-deps"]
        command += ["--python", sys.executable, "--cache-dir", cache, "--link-mode", "hardlink"]
        done = subprocess.run(
            [*command, *["--require-hashes"] * bool(sha256), "-r", "-"],
            input=f"{requirement} --hash=sha256:{sha256}" if sha256 else requirement,
            text=True,
            env={"UV_NO_INSTALLER_METADATA": "1", "HOME": cache},  # that metadata holds a time
        )
    if done.returncode:
        sys.exit(f"cannot install {wheel.name}")
    Path(sys.prefix, ".lock").unlink(missing_ok=True)
    return [file for info in set(PACKAGES.glob("*.dist-info")) - before for file in sign(info)]


def sign(info: Path) -> list[str]:
    """Add INSTALLER, and leave in RECORD only the files that are there."""
    (info / "INSTALLER").write_bytes(INSTALLER)
    with (info / "RECORD").open(encoding="utf-8", newline="") as record:
        listed = [row for row in csv.reader(record) if row and (PACKAGES / row[0]).exists()]
    for row in listed:
        row[0] = row[0].replace("../../../lib64/", "../../", 1)  # which is a link to lib
    rows = {row[0]: row for row in listed}
    digest = base64.urlsafe_b64encode(hashlib.sha256(INSTALLER).digest()).decode().rstrip("=")
    name = f"{info.name}/INSTALLER"
    rows[name] = [name, f"sha256={digest}", str(len(INSTALLER))]
    with (info / "RECORD").open("w", encoding="utf-8", newline="") as record:
        csv.writer(record, lineterminator="\n").writerows(sorted(rows.values()))
    return sorted(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("--uv", default=str(Path(__file__).with_name("uv")))
    parser.add_argument("--no-bytecode", action="store_true")
    parser.add_argument("folder", type=Path)
    parser.add_argument("wheels", nargs="+", metavar="FILE=SHA256")
    options = parser.parse_args()
    os.umask(0o022)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # One at a time: where two wheels write one path, the later must always win.
        for entry in options.wheels:
            file, _, sha256 = entry.partition("=")
            files = install(options.uv, options.folder / file, sha256)
            sources = [PACKAGES / f for f in files if f.endswith(".py") and f[:3] != "../"]
            batches = [sources[at : at + BATCH] for at in range(0, len(sources), BATCH)]
            list(pool.map(write_bytecode, [] if options.no_bytecode else batches))


if __name__ == "__main__":
    main()
