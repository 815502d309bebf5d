"""A command of nvcc's, and the folder that keeps it for later."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PROGRAMS = Path(__file__).parents[1]
DOES_NOT_COMPILE = 10  # an exit status, which lazy.c knows
DEPENDENCY_OPTIONS = ("-MF", "--dependency-output")


def value_of(command: list[str], option: str) -> str:
    return command[command.index(option) + 1]


def without(command: list[str], *options: str) -> list[str]:
    """And without their values."""
    pairs = zip(["", *command], command)
    return [word for before, word in pairs if before not in options and word not in options]


def folder_of(output: str | Path) -> Path:
    return Path(f"{output}.lazy").absolute()


def call_of(role: str, folder: Path) -> str:
    """For the card, which adds the name of what it wants."""
    return shlex.join([str(PROGRAMS / role), str(folder)])


def save(path: Path, facts: object) -> None:
    path.parent.mkdir(exist_ok=True)
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(facts), encoding="utf-8")
    unfinished.replace(path)


def save_command(path: Path, command: list[str], **facts: object) -> None:
    save(path, {"command": command, "directory": str(Path.cwd()), **facts})


@contextlib.contextmanager
def resumed(path: Path) -> Iterator[Any]:
    """What `save_command` kept, for one process at a time. Each card's asks for the same thing."""
    with path.open(encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        saved = json.load(file)
        os.chdir(saved["directory"] if Path(saved["directory"]).is_dir() else path.parent)
        yield saved


def blame(command: list[str]) -> int:
    """After a failure. Only the file as it was written may be blamed, by the compiler's errors."""
    done = subprocess.run(command, capture_output=True, errors="replace")
    errors = re.findall(r"(?m)^.*\berror\b.*", done.stdout + done.stderr)
    print(*" ".join(errors[:3]).split())
    return DOES_NOT_COMPILE if done.returncode and errors else 1
