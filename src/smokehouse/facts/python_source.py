"""What a Python file defines, imports and calls, by its text.

vLLM and transformers have thousands of files, too many for `ast`. Patterns are much faster than
that, and err on the quiet side: they find too many definitions, and too few unconditional uses.
"""

import re
from collections.abc import Iterator

from smokehouse.facts.model import Import, Module, When

_STATEMENT = re.compile(
    r"\n(?:(?P<block>try|except|if|elif|else|def|async|class|with|for)\b"
    r"|(?P<indent> *+)(?:from +(?P<source>[\w.]+) +import\b *"
    r"(?P<names>\([^()]*\)|(?:[^\n\\]|\\\n)*)"
    r"|import +(?P<modules>[\w., ]+)))"
)
_DEFINITION = re.compile(
    r"\n(?: {0,8}+(?:def|async def|class) +(\w+)| {0,4}+\(?(\w++(?:, *\w++)*+)\)? ?[:=])"
)
_PUNCTUATION = re.compile(r"#.*|;.*|[()\\]")
_OP = re.compile(r"""torch\.ops\.(\w+)\.(\w+)|register_fake\(["'](\w+)::(\w+)""")
_DYNAMIC = (
    "\n__getattr__",
    "\ndef __getattr__",
    "import *",
    "_LazyModule",
    "globals()",
    "sys.modules[",
)


def _without_docstrings(text: str) -> str:
    pieces = text.replace("\r\n", "\n").split('"""')
    return "\n" + ('""'.join(pieces[::2]) if len(pieces) % 2 else '"""'.join(pieces))


def _imports(text: str, package: str) -> Iterator[tuple[Import, list[str]]]:
    """Each import, with the names that it binds."""
    block = ""
    for found in _STATEMENT.finditer(text):
        if found["block"]:
            block = found["block"]
            continue
        when: When = "load"
        if found["indent"]:
            when = "try" if block == "try" and len(found["indent"]) <= 4 else "later"
        listed = _PUNCTUATION.sub("", found["names"] or found["modules"] or "")
        items = [item.split() for item in listed.split(",") if item.strip()]
        bound = [item[-1].partition(".")[0] for item in items]
        if when == "later":
            yield Import("", (), when), bound
        elif source := found["source"]:
            if dots := len(source) - len(source.lstrip(".")):
                source = f"{package.rsplit('.', dots - 1)[0]}.{source[dots:]}".rstrip(".")
            yield Import(source, tuple(item[0] for item in items if item[0] != "*"), when), bound
        else:
            yield from ((Import(item[0], (), when), bound) for item in items)


def read_provider(text: str) -> Module:
    text = _without_docstrings(text)
    defined = " ".join(map("".join, _DEFINITION.findall(text)))
    names = set(defined.replace(",", " ").split())
    names.update(name for _, bound in _imports(text, "") for name in bound)
    if is_dynamic := any(mark in text for mark in _DYNAMIC):
        names.update(re.findall(r'"(\w++)"', text))
    return Module(names="\n".join(sorted(names)), is_dynamic=is_dynamic)


def read_user(text: str, package: str) -> Module:
    """`package` is what relative imports start from."""
    text = _without_docstrings(text)
    ops: dict[str, When] = {}
    for found in _OP.finditer(text) if "torch.ops." in text or "register_fake" in text else ():
        line = text[
            text.rfind("\n", max(0, found.start() - 500), found.start()) + 1 : found.start()
        ]
        name = "::".join(filter(None, found.groups()))
        if re.fullmatch(r"@[\w.]*|\w+ = ", line):
            ops[name] = "load"
        elif "#" not in line:
            ops.setdefault(name, "later")
    imports = dict.fromkeys(each for each, _ in _imports(text, package) if each.when != "later")
    return Module(imports=tuple(imports), ops=ops)
