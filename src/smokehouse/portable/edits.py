"""What a lock's patches do to a file, and to its package's RECORD. Both builders use this."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
from collections.abc import Iterable, Mapping


def lines_of(data: bytes) -> list[bytes]:
    """As diff counts them."""
    return io.BytesIO(data).readlines()


def edited(data: bytes, edits: Iterable[tuple[int, int, str]]) -> bytes:
    """An edit has the number of lines before it, the number that it removes, and its own text."""
    for start, removed, added in edits:
        lines = lines_of(data)
        data = b"".join([*lines[:start], added.encode(), *lines[start + removed :]])
    return data


def record_digest(data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"sha256={digest}"


def record_with(record: bytes, files: Mapping[str, bytes]) -> bytes:
    rows = {row[0]: row for row in csv.reader(io.StringIO(record.decode()))}
    for path, data in files.items():
        rows[path] = [path, record_digest(data), str(len(data))]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(sorted(rows.values()))
    return text.getvalue().encode()
