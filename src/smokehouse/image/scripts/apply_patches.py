"""Apply the patches of a lock to the packages of this Python's environment."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from bytecode import BATCH, write_bytecode
from edits import edited, record_with
from install_wheels import PACKAGES


def patch(package: str, files: list[dict[str, Any]]) -> list[Path]:
    results = {}
    for file in files:
        path = PACKAGES / file["path"]
        data = edited(path.read_bytes() if path.exists() else b"", file["edits"])
        if hashlib.sha256(data).hexdigest() != file["sha256"]:
            sys.exit(f"cannot patch {path}: it is not the file of {package} that was locked")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        results[file["path"]] = data
    listed = distribution(package).files or []
    record = PACKAGES / next(
        each
        for each in listed
        if each.parts[1:] == ("RECORD",) and each.parts[0].endswith(".dist-info")
    )
    record.write_bytes(record_with(record.read_bytes(), results))
    return [PACKAGES / path for path in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-bytecode", action="store_true")
    parser.add_argument("lock", type=Path)
    options = parser.parse_args()
    os.umask(0o022)
    for entry in json.loads(options.lock.read_bytes())["packages"]:
        sources = patch(entry["name"], entry["patched"]["files"]) if "patched" in entry else []
        for at in range(0, 0 if options.no_bytecode else len(sources), BATCH):
            write_bytecode(sources[at : at + BATCH])


if __name__ == "__main__":
    main()
