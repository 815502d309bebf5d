"""One Python file. A server loads thousands, too many for `ast`, so patterns find what matters."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

# A pattern that starts with fixed text is searched for several times faster.
_DOCSTRING = re.compile(r'"""[^"]*+(?:"(?!"")[^"]*+)*+"""')
_LONG_STRING = re.compile(_DOCSTRING.pattern + r"|'''[^']*+(?:'(?!'')[^']*+)*+'''")
_SHORT_STRING = re.compile(r""""[^"\n]*+"|'[^'\n]*+'""")
_COMMENT = re.compile(r"#(?<=\s#).*")
_INDENTED = r"(?:\n(?:[ \t#)\]}].*+|(?=\n)))*+"  # the lines that go on from an unindented one
_BRANCHES = r"(?:\n(?:(?:[ \t)\]}]|(?:else|elif|except|finally)\b).*+|(?=\n)))*+"
_DEFINITION = re.compile(rf"\n(?:def|class|async def) (\w+).*+{_INDENTED}")
_DECORATOR = re.compile(rf"\n@.*+{_INDENTED}")
_FOR_TYPING = re.compile(rf"\nif (?:\w+\.)?TYPE_CHECKING:.*+{_INDENTED}")
_FROM = r"from +([\w.]+) +import\b *(\([^)]*\)|(?:[^\n\\;]|\\\n)*)"
_ANY_FROM = re.compile(rf"\n *+{_FROM}")
_STATEMENT = re.compile(rf"\n(?:{_FROM}|import +([^\n;]*)|((?:if|try|with)\b.*+{_BRANCHES}))")
# Where a module may open a library as it loads, all its statements are read.
OPENS_LIBRARIES = re.compile(r"CDLL|LoadLibrary|load\w*_librar")


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()


def parsed(text: str) -> list[ast.stmt]:
    """Nothing, if it is written for a later Python than ours."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


@lru_cache(maxsize=4096)  # Most lists of names are written many times.
def _items(listed: str) -> list[list[str]]:
    """`(a as b, c)` gives [[a, as, b], [c]]."""
    items = (item.split() for item in listed.replace("\\", " ").strip("() ").split(","))
    return [item for item in items if item]


def _without_long_strings(text: str) -> str:
    pattern = _LONG_STRING if "'''" in text else _DOCSTRING
    return "\n" + pattern.sub('""', text.replace("\r\n", "\n")) + "\n"


class Source:
    def __init__(self, read: Callable[[], str], package: str) -> None:
        """`package` is what relative imports start from."""
        self.package, self._read = package, read
        text = _without_long_strings(read())
        pieces = _DEFINITION.split(text)
        self.definitions = pieces[1::2]  # the names of its functions and classes
        self.outline = _COMMENT.sub("", "".join(pieces[::2])) + "\n"  # all the rest
        is_likely = "_librar" in text or "CDLL" in text or "LoadLibrary" in text
        self._may_open_libraries = is_likely and bool(OPENS_LIBRARIES.search(text))

    @cached_property
    def text(self) -> str:
        """It is read again, since few are asked for it and all would take hundreds of megabytes."""
        return _without_long_strings(self._read())

    def absolute(self, written: str) -> str:
        dots = len(written) - len(written.lstrip("."))
        if not dots:
            return written
        return f"{self.package.rsplit('.', dots - 1)[0]}.{written[dots:]}".rstrip(".")

    def imports_of(self, node: ast.Import | ast.ImportFrom) -> list[Import]:
        names = tuple(alias.name for alias in node.names)
        if isinstance(node, ast.Import):
            return [Import(name) for name in names]
        return [Import(self.absolute("." * node.level + (node.module or "")), names)]

    def statements(self) -> Iterator[Import | ast.stmt]:
        """Those at the top that may load something, in their order."""
        if self._may_open_libraries and (whole := self._all_but_definitions()):
            yield from whole
            return
        for source, names, modules, block in _STATEMENT.findall(self.outline):
            if source:
                yield Import(self.absolute(source), tuple(item[0] for item in _items(names)))
            elif modules:
                yield from (Import(item[0]) for item in _items(modules))
            elif "import " in block and not _FOR_TYPING.fullmatch(f"\n{block}"):
                yield from parsed(block)

    def _all_but_definitions(self) -> list[ast.stmt]:
        return parsed(_DECORATOR.sub("", self.outline)) or parsed(self.text)

    @cached_property
    def _at_run_time(self) -> str:
        return _FOR_TYPING.sub("", self.outline)

    @cached_property
    def names(self) -> set[str]:
        """All that it binds as it loads, and more: every word of the statements at its top."""
        words = re.findall(r"\w+", _SHORT_STRING.sub("", self._at_run_time))
        return {*self.definitions, *words}

    def _bound_by_imports(self, text: str) -> dict[str, Import]:
        bound = {}
        for source, names in _ANY_FROM.findall(text):
            for item in _items(names):
                bound[item[-1]] = Import(self.absolute(source), (item[0],))
        return bound

    @cached_property
    def imported(self) -> dict[str, Import]:
        """Where each name that it imports comes from."""
        return self._bound_by_imports(self._at_run_time)

    @cached_property
    def imported_for_typing(self) -> dict[str, Import]:
        """A lazy module says there what it would import."""
        return self._bound_by_imports("".join(_FOR_TYPING.findall(self.outline)))

    @cached_property
    def star_imports(self) -> list[str]:
        found = re.findall(r"from +([\w.]+) +import +\*", self._at_run_time)
        return list(map(self.absolute, found))

    def function(self, name: str) -> ast.FunctionDef | None:
        found = re.findall(rf"\ndef {name}\(.*+{_INDENTED}", self.text)
        body = parsed(found[0]) if len(found) == 1 else []
        return body[0] if body and isinstance(body[0], ast.FunctionDef) else None

    def constant(self, name: str) -> ast.expr | None:
        """What a name is given, if that is done once and at the top."""
        if len(re.findall(rf"{name}(?: *: *\w+)? *=[^=]", self.text)) != 1:
            return None
        found = re.search(rf"\n{name}(?: *: *\w+)? *=.*+{_INDENTED}", self.outline)
        match parsed(found[0]) if found else []:
            case [ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value)]:
                return value
        return None
