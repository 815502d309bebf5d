"""The file that is being read, and the way to the files that it names."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from smokehouse.adhoc.pasted import MAX_BYTES
from smokehouse.errors import BadInput

_MOST_FILES = 200


def decoded(data: bytes, name: object) -> str:
    text = data.decode(json.detect_encoding(data), "replace")  # PowerShell's `>` writes UTF-16.
    if len(data) > MAX_BYTES or "\0" in text:
        fix = f"give a text file of at most {MAX_BYTES >> 20} MiB."
        raise BadInput("too large, or not text.", fix, name)
    return text


def text_in(path: Path) -> str:
    with path.open("rb") as stream:
        return decoded(stream.read(MAX_BYTES + 1), path)


def with_plain_newlines(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path | None = None  # None for text that was pasted
    in_context: Callable[[str], Path | None] | None = None  # for a path inside a Docker build
    opened: list[Path] = field(default_factory=list)  # by it, and by all that it includes

    def __str__(self) -> str:
        return self.name

    def refuse(self, line: int, message: str, fix: str) -> BadInput:
        return BadInput(message, fix, f"{self.name}:{line}" if line else self.name)

    def path_of(self, written: str) -> Path:
        """From the file's own folder, or else from the current one."""
        if self.in_context and (copied := self.in_context(written)):
            return copied
        path = Path(written).expanduser()
        beside = (self.folder or Path()) / path
        return beside if beside.exists() or not path.exists() else path

    def open(self, written: str, line: int) -> tuple["Source", str]:
        if self.folder is None:
            fix = "give --from the path of this file, so that the other is found beside it."
            raise self.refuse(line, f"another file is included here: {written}.", fix)
        if "://" in written:
            raise self.refuse(line, "an address is included here.", "save that file, and name it.")
        if not (path := self.path_of(written)).is_file():
            raise self.refuse(line, f"there is no file {path}.", "put it there, or correct this.")
        self.opened.append(path)
        if len(self.opened) > _MOST_FILES:
            message = f"files are included more than {_MOST_FILES} times."
            raise self.refuse(line, message, f"see whether {path} includes itself.")
        other = replace(self, name=str(path), folder=path.parent, in_context=None)
        return other, with_plain_newlines(text_in(path))
