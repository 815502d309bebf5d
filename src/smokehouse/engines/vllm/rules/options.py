"""The options of `vllm serve`, as the source of a wheel declares them."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from smokehouse.audit.package import Package
from smokehouse.audit.python.source import parsed
from smokehouse.engines.vllm.layout import LAYOUT

_FLAG = re.compile(r"--?[A-Za-z][\w-]*")
_REGISTERED = re.compile(r"register_(?:lazy_)?module\(\s*(?:name=)?(\[[^\]]*\]|[\"'][^\"']+[\"'])")
_IN_A_TABLE = re.compile(r'(?m)^    "([\w.-]+)": \(')


def _flags_among(nodes: Iterable[ast.AST]) -> list[str]:
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [text for text in texts if isinstance(text, str) and _FLAG.fullmatch(text)]


def _declared(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each flag, and whether it may be a switch that also has a form with `no-`."""
    match node:
        case ast.Call(func=ast.Attribute(attr="add_argument"), args=args, keywords=keywords):
            is_derived = any(each.arg is None for each in keywords)  # from a field of a class
            may_be_negated = is_derived or "BooleanOptionalAction" in ast.unparse(node)
            yield from ((flag, may_be_negated) for flag in _flags_among(args))
        case ast.For(iter=ast.List() | ast.Tuple() as items):
            yield from ((flag, False) for flag in _flags_among(ast.walk(items)))
        case ast.ClassDef(name=name, body=body) if name.endswith(LAYOUT["flags"]["of-fields"]):
            for field in body:
                if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name):
                    yield f"--{field.target.id}", "bool" in ast.unparse(field.annotation)


class Options:
    def __init__(self, package: Package) -> None:
        self._package = package

    def _texts_of(self, pattern: str) -> Iterator[str]:
        paths = (path for path in self._package.python if re.fullmatch(pattern, path))
        return map(self._package.text_of, paths)

    @cached_property
    def _declared(self) -> list[tuple[str, bool]]:
        statements = (
            each for text in self._texts_of(LAYOUT["flags"]["files"]) for each in parsed(text)
        )
        nodes = (node for statement in statements for node in ast.walk(statement))
        return [
            (flag.replace("_", "-"), negated) for node in nodes for flag, negated in _declared(node)
        ]

    @cached_property
    def flags(self) -> set[str]:
        return {"--help", "-h", *(flag for flag, _ in self._declared)}

    @property
    def are_found(self) -> bool:
        return self.flags.issuperset(LAYOUT["flags"]["in-every-release"])

    def _opposites_of(self, flag: str) -> Iterator[str]:
        """Later releases pair each --enable-x with a --disable-x."""
        pairs = [("--no-", "--")]
        if any('"--disable-"' in text for text in self._texts_of(LAYOUT["flags"]["parser"])):
            pairs += [("--enable-", "--disable-"), ("--disable-", "--enable-")]
        for start, other in pairs:
            if flag.startswith(start):
                yield other + flag.removeprefix(start)

    def takes(self, written: str) -> bool:
        """argparse takes any start of a flag that no other has, and `-O3` for `-O 3`."""
        flag = written.replace("_", "-")
        if flag in self.flags or re.fullmatch(r"-O\d", flag):
            return True
        if any((switch, True) in self._declared for switch in self._opposites_of(flag)):
            return True
        return sum(each.startswith(flag) for each in self.flags) == 1

    def parsers_in(self, folder: str) -> set[str]:
        """The names under which they are registered."""
        names: set[str] = set()
        for text in self._texts_of(rf"{folder}/\w+\.py"):
            names.update(_IN_A_TABLE.findall(text) if "_TO_REGISTER" in text else ())
            for written in _REGISTERED.findall(text):
                names.update(re.findall(r"[\"']([^\"']+)[\"']", written))
        return names
