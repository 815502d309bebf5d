"""A wheel of the installed Smokehouse, so that workflows need no address to install it from."""

import csv
import io
import zipfile
from importlib.metadata import distribution
from importlib.resources import files
from importlib.resources.abc import Traversable

from smokehouse import __version__
from smokehouse.portable.edits import record_digest

FILE = f"smokehouse-{__version__}-py3-none-any.whl"
_INFO = f"smokehouse-{__version__}.dist-info"
_WHEEL = "Wheel-Version: 1.0\nGenerator: smokehouse\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _files_in(folder: Traversable, path: str) -> dict[str, bytes]:
    found = {}
    for entry in folder.iterdir():
        if entry.is_file():
            found[f"{path}/{entry.name}"] = entry.read_bytes()
        elif entry.name != "__pycache__":
            found |= _files_in(entry, f"{path}/{entry.name}")
    return found


def own_wheel() -> bytes:
    """The same installation gives the same bytes."""
    members = _files_in(files("smokehouse"), "smokehouse")
    for name in ("METADATA", "entry_points.txt"):
        members[f"{_INFO}/{name}"] = (distribution("smokehouse").read_text(name) or "").encode()
    members[f"{_INFO}/WHEEL"] = _WHEEL.encode()
    record = io.StringIO()
    rows = [(name, record_digest(data), len(data)) for name, data in sorted(members.items())]
    csv.writer(record, lineterminator="\n").writerows([*rows, (f"{_INFO}/RECORD", "", "")])
    members[f"{_INFO}/RECORD"] = record.getvalue().encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in sorted(members.items()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return wheel.getvalue()
