"""The values that vLLM takes for a flag or a variable that is not given, read from its source."""

import ast
import re
from collections.abc import Iterator

from smokehouse.audit.package import Package
from smokehouse.audit.python.source import parsed
from smokehouse.engines.vllm.layout import LAYOUT
from smokehouse.engines.vllm.rules.options import Options


def _plain_defaults(text: str) -> Iterator[tuple[str, str]]:
    """Of the fields of its classes, and of the names that it declares for type checkers."""
    blocks = (each.body for each in parsed(text) if isinstance(each, (ast.ClassDef, ast.If)))
    for field in (statement for block in blocks for statement in block):
        if not (isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)):
            continue
        value = field.value
        if isinstance(value, ast.Call):  # Field(default=…)
            value = next((each.value for each in value.keywords if each.arg == "default"), None)
        if isinstance(value, (ast.Constant, ast.UnaryOp, ast.BinOp)):
            yield field.target.id, ast.unparse(value)


def defaults_of(vllm: Package) -> dict[str, str]:
    """One that vLLM works out as it starts, or that two of its classes give, is left out."""
    flags, found = Options(vllm).flags, dict[str, set[str]]()
    for path in (each for each in vllm.python if re.fullmatch(LAYOUT["flags"]["defaults"], each)):
        for name, value in _plain_defaults(vllm.text_of(path)):
            flag = "--" + name.replace("_", "-")
            if name.startswith("VLLM_") or flag in flags:
                found.setdefault(flag if flag in flags else name, set()).add(value)
    return {name: values.pop() for name, values in found.items() if len(values) == 1}
