"""Whether a pass with the user's own model was earned by the files that it has today."""

from collections.abc import Sequence
from pathlib import Path

from smokehouse.errors import BadInput
from smokehouse.files import cache_folder, checksum_of, code_version, write_text
from smokehouse.matrix.stack import Stack
from smokehouse.models import launched_files
from smokehouse.portable.model_files import checksum, checksum_of_launched, files_in
from smokehouse.results.cells import Check, ModelFiles
from smokehouse.verbose import cache_hit


def _contents(folder: Path) -> str | None:
    """None if this machine does not have the model. Reading one takes minutes, so it is cached."""
    try:
        states = [(path, path.stat()) for path in files_in(folder.resolve())]
        if not states:
            return None
        # The time of the last change of status cannot be set back, as that of the content can.
        stamps = [(path, state.st_size, state.st_ctime_ns, state.st_ino) for path, state in states]
        key = checksum_of(code_version("portable/model_files.py"), stamps)
        entry = cache_folder() / "models" / key
        if entry.exists():
            cache_hit(f"the checksum of {folder}")
        else:
            write_text(entry, checksum(folder))
        return entry.read_text(encoding="utf-8")
    except OSError:
        return None


def _launched(path: Path) -> str | None:
    """New weights void no pass of the launch rung that did not read them."""
    try:
        return checksum_of_launched(launched_files(path))
    except (BadInput, OSError):
        return None


class CurrentModel:
    """What is known of one model's files: from this machine, or else from its newest run."""

    def __init__(self, stack: Stack, name: str, runs: Sequence[Check]) -> None:
        """`runs` are the checks with this model, the oldest first."""
        self._name, self._path = name, stack.models[name].path
        recorded = [check.model for check in runs if check.model]
        is_whole = stack.models[name].may_have_weights and all(r.rung != "launch" for r in runs)
        self._here = None
        if recorded:
            folder = stack.model_folder(name)
            self._here = _contents(folder) if is_whole else _launched(folder)
        self._last_run: ModelFiles | None = recorded[-1] if recorded else None

    def objection(self, check: Check) -> str | None:
        if not self._last_run:
            return None  # The first release recorded no files, and its results still count.
        if not check.model:
            return "its pass does not say which files it was for, and a later run does."
        if self._here:
            is_same = check.model.contents == self._here
        else:
            is_same = check.model == ModelFiles(path=self._path, contents=self._last_run.contents)
        return None if is_same else f"its pass was for other files than {self._path} holds now."

    @property
    def caveat(self) -> str | None:
        if not self._last_run:
            return f"the pass with the model {self._name} does not say which files it was for."
        if not self._here:
            return f"{self._path} is not on this machine, so it is taken to be as it was last run."
        return None
