"""The torch ops that a Python file names, by its text. vLLM has too many files for `ast`."""

import re

from smokehouse.facts.model import When

_OP = re.compile(r"""torch\.ops\.(\w+)\.(\w+)|register_fake\(["'](\w+)::(\w+)""")
_AT_LOAD = re.compile(r"@[\w.]*|\w+ = ")  # what stands before it in a decorator or a constant


def ops_in(text: str) -> dict[str, When]:
    if "torch.ops." not in text and "register_fake" not in text:
        return {}
    pieces = text.replace("\r\n", "\n").split('"""')
    if len(pieces) % 2:
        text = '""'.join(pieces[::2])  # without its docstrings
    ops: dict[str, When] = {}
    for found in _OP.finditer(text):
        before = text[max(0, found.start() - 500) : found.start()].rpartition("\n")[2]
        name = "::".join(filter(None, found.groups()))
        if _AT_LOAD.fullmatch(before):
            ops[name] = "load"
        elif "#" not in before:
            ops.setdefault(name, "later")
    return ops
