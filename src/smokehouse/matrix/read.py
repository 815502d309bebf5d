"""Open a matrix file. Every refusal names the line and the next step."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from smokehouse.document import Node, fold_key, read_document
from smokehouse.errors import BadInput, suggest
from smokehouse.matrix import schema
from smokehouse.matrix.expand import MAX_STACKS, stacks_of
from smokehouse.matrix.pins import Invalid
from smokehouse.matrix.stack import Matrix, Stack

_INNER: dict[object, type[BaseModel]] = {
    "indexes": schema.Index,
    "waive": schema.Waiver,
    "models": schema.Model,
    "source": schema.SourceBuild,
    "waive-failures": schema.FailureWaiver,
}
_AT_THE_TOP: dict[tuple[object, ...], type[BaseModel]] = {
    (): schema.MatrixFile,
    ("sign",): schema.Sign,
    ("vulnerabilities",): schema.Vulnerabilities,
    ("vulnerabilities", "waive"): schema.VulnerabilityWaiver,
}
_EXPECTED = {
    "string_type": "a single value",
    "list_type": "a list",
    "dict_type": "a mapping of `key: value` lines",
    "model_type": "a mapping of `key: value` lines",
    "too_short": "at least one entry",
}


def read_matrix(file: Path) -> Matrix:
    if not file.is_file():
        fix = "name a matrix with --matrix, or start one with `smokehouse init`."
        raise BadInput(f"there is no file {file}.", fix)
    root = read_document(file)
    try:
        written = schema.MatrixFile.model_validate(root.plain())
    except ValidationError as error:
        raise _refusal(file, root, min(error.errors(), key=_precedence)) from None
    stacks: dict[str, Stack] = {}
    for name, settings in written.stacks.items():
        for entry, stack in stacks_of(file, root, name, written.defaults, settings):
            # Folder names ignore case on some systems.
            if stacks.setdefault(stack.name.lower(), stack) is not stack:
                raise entry.refuse("", f"two stacks are named {stack.name}.", "rename one.")
            if len(stacks) > MAX_STACKS:
                raise entry.refuse("", f"more than {MAX_STACKS} stacks.", "split the matrix.")
    sign = written.sign
    if sign and sign.key and "://" not in sign.key:
        sign = sign.model_copy(update={"key": str(file.parent.absolute() / sign.key)})
    shared = (replace(s, sign=sign, repository=written.repository) for s in stacks.values())
    return Matrix(file, written.registry, tuple(shared), sign, written.vulnerabilities)


def _precedence(error: ErrorDetails) -> int:
    """Another format explains everything else, and a mistyped key explains a missing one."""
    order = ("literal_error", "extra_forbidden", "value_error")
    return order.index(error["type"]) if error["type"] in order else len(order)


def _refusal(file: Path, root: Node, error: ErrorDetails) -> BadInput:
    path = error["loc"]
    where = f"{file}:{root.nearest(*path).line}"
    key = next((s for s in reversed(path) if isinstance(s, str) and "[" not in s), "the file")
    if isinstance(cause := error.get("ctx", {}).get("error"), Invalid):
        return BadInput(cause.message, cause.fix, where)
    if error["type"] == "extra_forbidden":
        steps = path[1 + (path[0] == "stacks") : -1]
        inner = next((_INNER[step] for step in steps if step in _INNER), schema.Settings)
        section = _AT_THE_TOP.get(path[:-1][:2], inner)
        fix = suggest(key, map(fold_key, section.model_fields))
        if section is schema.MatrixFile and key in map(fold_key, schema.Settings.model_fields):
            fix = "indent it under a stack or under `defaults`."
        return BadInput(f"unknown key `{key}`.", fix, where)
    if error["type"] == "missing":
        fix = "add `format: 1` at the top." if key == "format" else "add it."
        return BadInput(f"`{key}` is missing.", fix, where)
    if error["type"] == "literal_error":
        fix = "write `format: 1`, or upgrade Smokehouse if a later release wrote this file."
        return BadInput(f"unknown format `{error['input']}`.", fix, where)
    expected = _EXPECTED.get(error["type"], error["msg"])
    return BadInput(f"`{key}` needs {expected}.", "see the matrix's reference page.", where)
