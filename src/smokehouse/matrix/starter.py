"""The files that `smokehouse init` writes."""

import json
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from smokehouse.errors import BadInput
from smokehouse.files import write_text
from smokehouse.matrix.schema import json_schema
from smokehouse.progress import Progress


def starter_text(name: str) -> str:
    return (files("smokehouse") / "templates/starter" / name).read_text(encoding="utf-8")


def write_starter(
    folder: Path, matrix_name: str, progress: Progress, make_matrix: Callable[[], str] | None = None
) -> list[Path]:
    """Writes nothing if any of the files is there already."""
    texts = {
        folder / matrix_name: starter_text("matrix.yaml"),
        folder / "matrix.schema.json": json.dumps(json_schema(), indent=2) + "\n",
        folder / "noxfile.py": starter_text("noxfile.py"),
        folder / ".github/workflows/smokehouse.yml": starter_text("smokehouse.yml"),
        folder / ".github/workflows/nightly.yml": starter_text("nightly.yml"),
        folder / ".github/actions/smokehouse/action.yml": starter_text("action.yml"),
    }
    if taken := [str(path) for path in texts if path.exists()]:
        fix = "run `smokehouse init` in an empty folder."
        raise BadInput(f"{', '.join(taken)} would be overwritten; nothing was written.", fix)
    if make_matrix:
        texts[folder / matrix_name] = make_matrix()
    if (folder / ".gitignore").exists():
        progress.note("Add /results/ to your .gitignore.")
    else:
        texts[folder / ".gitignore"] = "/results/\n/.nox/\n__pycache__/\n"
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)
