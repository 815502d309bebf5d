"""What an environment or an image has, as portable/inventory.py prints it there."""

from pathlib import Path

from pydantic import ValidationError

from smokehouse.errors import Unavailable, tail
from smokehouse.portable import inventory
from smokehouse.stored import Frozen

SCRIPT = ("-B", "-s", "-c", Path(inventory.__file__).read_text(encoding="utf-8"))


class Inventory(Frozen):
    python: str
    folders: tuple[str, ...]  # those with packages, in the order of importing
    sources: tuple[str, ...]  # the other folders that are imported from, such as editable ones
    glibc: str
    libraries: tuple[str, ...]
    compilers: dict[str, str]  # their versions; Python.h counts as one


def read_inventory(output: bytes, subject: object, fix: str) -> Inventory:
    text = output.decode(errors="replace").strip()
    try:
        return Inventory.model_validate_json(text.rpartition("\n")[2])
    except ValidationError:
        raise Unavailable(f"the Python of {subject} does not run:\n{tail(text, 5)}", fix) from None
