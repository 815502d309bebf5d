"""The files that `smokehouse init` writes."""

import csv
import hashlib
import io
import itertools
import json
import os
import zipfile
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

from smokehouse import __version__
from smokehouse.errors import BadInput
from smokehouse.files import PACKAGE, write_bytes, write_text
from smokehouse.matrix.enterprise import MARK, for_enterprise_server
from smokehouse.matrix.schema import json_schema
from smokehouse.portable.edits import record_digest
from smokehouse.progress import Progress

ACTION = ".github/actions/smokehouse"
_NIGHTLY, _OVERDUE = ".github/workflows/nightly.yml", ".github/workflows/overdue.yml"
# The start of the sha256 of each workflow file of an earlier release, which is safe to replace.
_RELEASED = {
    *("503b36cd75c06c83", "87f4f5107ceae944"),  # nightly.yml
    "1ca097f7fe29a88c",  # smokehouse.yml
    *("f6f7510fd5a53701", "27b8db01e90ce316"),  # action.yml
}
_WHEEL_FILE = f"smokehouse-{__version__}-py3-none-any.whl"
_INFO = f"smokehouse-{__version__}.dist-info"
_WHEEL = "Wheel-Version: 1.0\nGenerator: smokehouse\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def starter_text(name: str) -> str:
    return (PACKAGE / "templates/starter" / name).read_text(encoding="utf-8")


def _workflows(folder: Path, is_enterprise: bool) -> dict[Path, str]:
    names = (".github/workflows/smokehouse.yml", _NIGHTLY, _OVERDUE, f"{ACTION}/action.yml")
    texts = {folder / name: starter_text(Path(name).name) for name in names}
    if is_enterprise:
        texts[folder / _NIGHTLY] = for_enterprise_server(texts[folder / _NIGHTLY])
        del texts[folder / _OVERDUE]
    return texts


def _has_enterprise_workflows(folder: Path) -> bool:
    return MARK in (_text_of(folder / _NIGHTLY) or "")


def _schema() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def _text_of(path: Path) -> str | None:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else None


def outdated_workflows(folder: Path) -> list[Path]:
    """Those that are missing, or are as an earlier release wrote them."""
    outdated = []
    for path, current in _workflows(folder, _has_enterprise_workflows(folder)).items():
        text = _text_of(path)
        if text is None or (text != current and _is_released(text)):
            outdated.append(path)
    return outdated


def _is_released(text: str) -> bool:
    return hashlib.sha256(text.encode()).hexdigest()[:16] in _RELEASED


def _keep_if_edited(path: Path, progress: Progress) -> None:
    old = _text_of(path)
    if old is None or old == starter_text(path.name) or _is_released(old):
        return
    names = (path.with_name(f"{path.name}.old{n or ''}") for n in itertools.count())
    kept = next(name for name in names if not name.exists())
    write_bytes(kept, path.read_bytes())
    progress.note(f"{path} had changes of your own. Carry them over from {kept.name}.")


def update_starter(folder: Path, progress: Progress, is_enterprise: bool) -> list[Path]:
    """The workflows, the schema and the wheel. An edited workflow is kept beside its new one."""
    written = []
    workflows = _workflows(folder, is_enterprise or _has_enterprise_workflows(folder))
    for path, text in (workflows | {folder / "matrix.schema.json": _schema()}).items():
        if _text_of(path) == text:
            continue
        if path in workflows:
            _keep_if_edited(path, progress)
        write_text(path, text)
        written.append(path)
    if (overdue := folder / _OVERDUE) not in workflows and overdue.is_file():
        _keep_if_edited(overdue, progress)
        overdue.unlink()
        progress.note(f"{overdue} is removed, since it cannot work on GitHub Enterprise Server.")
    return written + _write_wheel(folder)


def _write_wheel(folder: Path) -> list[Path]:
    path, wheel = folder / ACTION / _WHEEL_FILE, own_wheel()
    if (folder / "src/smokehouse").is_dir() or (path.is_file() and path.read_bytes() == wheel):
        return []
    write_bytes(path, wheel)
    for other in set(path.parent.glob("smokehouse-*.whl")) - {path}:
        other.unlink()
    return [path]


def write_starter(
    folder: Path,
    matrix_name: str,
    progress: Progress,
    is_enterprise: bool,
    make_matrix: Callable[[], str] | None,
) -> list[Path]:
    """Writes nothing if any of the files is there already."""
    texts = {
        folder / matrix_name: starter_text("matrix.yaml"),
        folder / "matrix.schema.json": _schema(),
        folder / "noxfile.py": starter_text("noxfile.py"),
        **_workflows(folder, is_enterprise),
    }
    if taken := [str(path) for path in texts if path.exists()]:
        fix = "run `smokehouse init` in an empty folder, or add --update for newer workflows."
        raise BadInput(f"{', '.join(taken)} would be overwritten; nothing was written.", fix)
    if make_matrix:
        texts[folder / matrix_name] = make_matrix()
    if (folder / ".gitignore").exists():
        progress.note("Add /results/ to your .gitignore.")
    else:
        texts[folder / ".gitignore"] = "/results/\n/.nox/\n__pycache__/\n"
    for path, text in texts.items():
        write_text(path, text)
    return [*texts, *_write_wheel(folder)]


def own_wheel() -> bytes:
    """Workflows need no address to install it from. One installation gives the same bytes."""
    paths = (Path(top, name) for top, _, own in os.walk(PACKAGE, followlinks=True) for name in own)
    sources = (path for path in paths if path.parent.name != "__pycache__")
    members = {str(path.relative_to(PACKAGE.parent)): path.read_bytes() for path in sources}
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
