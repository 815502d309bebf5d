"""What locks and results share: JSON files that carry a format number."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from smokehouse.errors import BadInput
from smokehouse.files import write_text

MAX_BYTES = 16 * 2**20


def read_json(path: Path, most_bytes: int, fix: str) -> object:
    if path.stat().st_size > most_bytes:
        raise BadInput(f"the file is larger than {most_bytes >> 20} MiB.", fix, path)
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise BadInput(f"not JSON: {error.msg}.", fix, f"{path}:{error.lineno}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"not JSON: {error}.", fix, path) from None


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Stored(Frozen):
    format: Literal[1] = 1

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True) + "\n"

    def write(self, path: Path) -> None:
        write_text(path, self.to_json())

    @classmethod
    def read(cls, path: Path, fix: str) -> Self:
        data = read_json(path, MAX_BYTES, fix)
        number = data.get("format") if isinstance(data, dict) else None
        if not isinstance(number, int):
            raise BadInput("the file has no format number.", fix, path)
        if number > 1:
            raise BadInput(f"format {number} is from a later release.", "upgrade Smokehouse.", path)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise BadInput(f"{field}: {first['msg']}.", fix, path) from None
