"""The evidence. Every file has a name of its own, so folders from many machines can be merged."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

from smokehouse.matrix.stack import Stack


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def results_folder(stack: Stack) -> Path:
    return stack.matrix_file.parent / "results" / stack.name


def unique_name(subject: str, time: datetime) -> str:
    return f"{subject}-{time:%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.json"
