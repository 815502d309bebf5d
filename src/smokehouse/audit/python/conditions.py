"""The value of an `if` at the top of a module: True, False, or None where the text cannot tell."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from smokehouse.audit.python.modules import Module, Modules
from smokehouse.hardware.systems import numbers

_DEEPEST = 8  # of names that stand for other names
_ASKS_FOR_A_MODULE = re.compile(r"find_spec|_?(has_module|is_package_(available|installed))")
_ON_LINUX = {
    "sys.platform": "linux",
    "os.name": "posix",
    "platform.system()": "Linux",
    "platform.python_implementation()": "CPython",
    "sys.implementation.name": "cpython",
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def called_name(call: ast.Call) -> str:
    """The last word of what is called."""
    match call.func:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


class Conditions:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._python = numbers(modules.python)
        self._known: dict[tuple[Module, str], bool | None] = {}

    def holds(self, test: ast.expr, module: Module, depth: int = 0) -> bool | None:
        if depth > _DEEPEST:
            return None
        match test:
            case ast.Constant(value=value):
                return bool(value)
            case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
                return False
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                value = self.holds(operand, module, depth + 1)
                return None if value is None else not value
            case ast.BoolOp(op=op, values=parts):
                values = {self.holds(part, module, depth + 1) for part in parts}
                decisive = isinstance(op, ast.Or)
                if decisive in values:
                    return decisive
                return None if None in values else not decisive
            case ast.Compare(left=ast.Call() as call, ops=[ast.IsNot()]):
                return self._finds(call)
            case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=0)):
                return self._finds(call)  # transformers 5 answers with a pair.
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return self._compares(left, op, right)
            case ast.Name(id=name) | ast.Call(func=ast.Name(id=name), args=[], keywords=[]):
                if (module, name) not in self._known:
                    self._known[module, name] = self._named(name, module, depth + 1)
                return self._known[module, name]
            case ast.Call():
                return self._finds(test)
        return None

    def _finds(self, call: ast.Call) -> bool | None:
        match call.args:
            case [ast.Constant(value=str(name))] if _ASKS_FOR_A_MODULE.fullmatch(called_name(call)):
                if self._modules.find(name):
                    return True
                return False if self._modules.is_absent(name.partition(".")[0]) else None
        return None

    def _compares(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> bool | None:
        subject, compare = ast.unparse(left), _COMPARISONS.get(type(op))
        match right:
            case ast.Constant(value=str(word)) if compare and subject in _ON_LINUX:
                return compare(_ON_LINUX[subject], word)
            case ast.Tuple(elts=[ast.Constant(value=int(major)), ast.Constant(value=int(minor))]):
                versions = {
                    "sys.version_info": (*self._python, 0),
                    "sys.version_info[:2]": self._python,
                }
                if compare and subject in versions:
                    return compare(versions[subject], (major, minor))
        return None

    def _named(self, name: str, module: Module, depth: int) -> bool | None:
        """A constant, or a function such as `is_torchvision_available` that only returns one."""
        if not (origin := self._modules.origin(module, name)):
            return None
        module, name = origin
        if not module.source:
            return None
        if function := module.source.function(name):
            match function.body:
                case [ast.Return(value=ast.expr() as value)] | [
                    ast.Expr(value=ast.Constant()),
                    ast.Return(value=ast.expr() as value),
                ]:
                    return self.holds(value, module, depth)
            return None
        constant = module.source.constant(name)
        return self.holds(constant, module, depth) if constant else None
