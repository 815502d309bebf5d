"""Install wheels into this Python's environment, so that the same wheels give the same bytes."""

from __future__ import annotations

import argparse
import csv
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("purelib"))


def install(uv: str, wheel: Path, sha256: str) -> list[str]:
    """Returns the Python files that the wheel brought."""
    before = set(PACKAGES.glob("*.dist-info"))
    # The cache is beside the environment, so that files are linked into it and not copied.
    with tempfile.TemporaryDirectory(dir=sys.prefix) as cache:
        command = [uv, "pip", "install", "--quiet", "--offline", "--no-config", "--no-deps"]
        command += ["--python", sys.executable, "--cache-dir", cache, "--link-mode", "hardlink"]
        done = subprocess.run(
            [*command, "--require-hashes", "-r", "-"],
            input=f"{wheel.name.partition('-')[0]} @ {wheel.as_uri()} --hash=sha256:{sha256}",
            text=True,
            env={"UV_NO_INSTALLER_METADATA": "1", "HOME": cache},  # that metadata holds a time
        )
    if done.returncode:
        sys.exit(f"cannot install {wheel.name}")
    records = (folder / "RECORD" for folder in set(PACKAGES.glob("*.dist-info")) - before)
    rows = (row for r in records for row in csv.reader(r.read_text(encoding="utf-8").splitlines()))
    return [row[0] for row in rows if row and row[0].endswith(".py") and row[0][:3] != "../"]


def compile_bytecode(files: list[str]) -> None:
    """Bytecode depends on what its process compiled before, so each wheel gets its own process.

    Wheels hold templates and examples that do not compile, so the exit status means nothing.
    """
    command = [sys.executable, "-S", "-B", "-W", "ignore", "-m", "compileall", "-qq", "-f"]
    subprocess.run(
        [*command, "--invalidation-mode", "checked-hash", "-i", "-"],
        input="\n".join(str(PACKAGES / file) for file in sorted(files)).encode(),
        env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"},
        cwd="/",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("--uv", default=str(Path(__file__).with_name("uv")))
    parser.add_argument("--no-bytecode", action="store_true")
    parser.add_argument("folder", type=Path)
    parser.add_argument("wheels", nargs="+", metavar="FILE=SHA256")
    options = parser.parse_args()
    os.umask(0o022)
    # One at a time: where two wheels write one path, the later must always win.
    owners: dict[str, str] = {}
    for entry in options.wheels:
        file, _, sha256 = entry.partition("=")
        owners.update(dict.fromkeys(install(options.uv, options.folder / file, sha256), file))
    by_wheel: dict[str, list[str]] = {}
    for source, file in owners.items():
        by_wheel.setdefault(file, []).append(source)
    if not options.no_bytecode:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_bytecode, sorted(by_wheel.values(), key=len, reverse=True)))


if __name__ == "__main__":
    main()
