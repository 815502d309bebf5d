"""What a module does as it loads: the modules that it imports and the libraries that it opens."""

import ast
import operator
import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import Any, NamedTuple

from smokehouse.audit.python.modules import Module, Modules
from smokehouse.audit.python.source import OPENS_LIBRARIES, Import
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
NOT_FOUND, IMPORT_ERROR = "ModuleNotFoundError", "ImportError"
OS_ERROR, RUNTIME_ERROR = "OSError", "RuntimeError"
Errors = frozenset[str]
ALL_ERRORS: Errors = frozenset({NOT_FOUND, IMPORT_ERROR, OS_ERROR, RUNTIME_ERROR})
_CAUGHT_BY = {
    NOT_FOUND: {NOT_FOUND},
    IMPORT_ERROR: {NOT_FOUND, IMPORT_ERROR},
    **{name: {OS_ERROR} for name in (OS_ERROR, "IOError", "EnvironmentError")},
    RUNTIME_ERROR: {RUNTIME_ERROR},
    **{name: set() for name in ("AttributeError", "KeyError", "TypeError", "ValueError")},
}
_LOADERS = ("CDLL", "LoadLibrary", "load_library")
_DEEPEST_CALL = 2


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
                short = self._python
                versions = {"sys.version_info": (*short, 0), "sys.version_info[:2]": short}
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


class Opening(NamedTuple):
    """A library that is opened by name. If the name is worked out, `words` may start it."""

    name: str | None
    error: str  # what is raised if it cannot be
    words: tuple[str, ...] = ()


class Step(NamedTuple):
    action: Import | Opening
    passes_on: Errors  # those that no `try` around it swallows


# It yields steps, and returns whether the statements after it are sure to be reached.
_Walk = Generator[Step, None, bool]


def _caught_by(handler: ast.ExceptHandler) -> set[str]:
    """An exception that is not known here may be the base of any."""
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    names = [ast.unparse(kind) if kind else "" for kind in kinds]
    return {error for name in names for error in _CAUGHT_BY.get(name, ALL_ERRORS)}


def _raised_at_the_end(body: list[ast.stmt], usual: Errors) -> Errors:
    match body[-1]:
        case ast.Raise(exc=ast.Call(func=ast.Name(id=name))) if name in ALL_ERRORS:
            return frozenset({name})
        case ast.Raise():
            return usual
    return frozenset()


def _still_raised(handlers: list[ast.ExceptHandler], passes_on: Errors) -> Errors:
    """A handler that ends by raising is no guard."""
    errors = set()
    for error in ALL_ERRORS:
        handler = next((each for each in handlers if error in _caught_by(each)), None)
        same = frozenset({error})
        if (_raised_at_the_end(handler.body, same) if handler else same) & passes_on:
            errors.add(error)
    return frozenset(errors)


def _may_leave(node: ast.stmt) -> bool:
    return any(isinstance(inner, ast.Return) for inner in ast.walk(node))


class Steps:
    def __init__(self, modules: Modules) -> None:
        self._modules, self._conditions = modules, Conditions(modules)
        self.of_module = cache(self._of_module)

    def _of_module(self, module: Module) -> list[Step]:
        statements = module.source.statements() if module.source else ()
        return list(self._walk(statements, module, ALL_ERRORS, 0))

    def of_function(self, module: Module, name: str) -> list[Step]:
        function = module.source.function(name) if module.source else None
        return list(self._walk(function.body, module, ALL_ERRORS, 1)) if function else []

    def _walk(
        self, statements: Iterable[Import | ast.stmt], module: Module, passes_on: Errors, depth: int
    ) -> _Walk:
        for statement in statements:
            if isinstance(statement, Import):
                yield Step(statement, passes_on)
            elif not (yield from self._statement(statement, module, passes_on, depth)):
                return False
        return True

    def _statement(self, node: ast.stmt, module: Module, passes_on: Errors, depth: int) -> _Walk:
        match node:
            case ast.Import() | ast.ImportFrom() if module.source:
                yield from (Step(each, passes_on) for each in module.source.imports_of(node))
            case ast.If(test=test, body=body, orelse=otherwise):
                if (holds := self._conditions.holds(test, module)) is None:
                    return not _may_leave(node)
                taken = body if holds else otherwise
                return (yield from self._walk(taken, module, passes_on, depth))
            case ast.Try():
                return (yield from self._try(node, module, passes_on, depth))
            case ast.With(items=items, body=body):
                if any("suppress" in ast.unparse(item) for item in items):
                    passes_on = frozenset()
                return (yield from self._walk(body, module, passes_on, depth))
            case ast.Expr(value=value) | ast.Assign(value=value) if isinstance(value, ast.Call):
                if opening := self._opening(value, module, depth):
                    yield Step(opening, passes_on)
            case ast.Return(value=ast.Call() as call):
                if opening := self._opening(call, module, depth):
                    yield Step(opening, passes_on)
                return False
            case ast.Return() | ast.Raise():
                return False
            case ast.For() | ast.While():
                return not _may_leave(node)
        return True

    def _try(self, node: ast.Try, module: Module, passes_on: Errors, depth: int) -> _Walk:
        within = _still_raised(node.handlers, passes_on)
        for step in self._walk(node.body, module, within, depth):
            yield step
            if isinstance(step.action, Import) and self.is_absent(step.action):
                handlers = [each for each in node.handlers if NOT_FOUND in _caught_by(each)]
                fallback = handlers[0].body if handlers else []
                return (yield from self._walk(fallback, module, passes_on, depth))
        # What else the body does may fail unseen, so its `else` is not sure to run.
        return not _may_leave(node)

    def is_absent(self, imported: Import) -> bool:
        return self._modules.is_absent(imported.module.partition(".")[0])

    def _opening(self, call: ast.Call, module: Module, depth: int) -> Opening | None:
        name = called_name(call)
        if (name in _LOADERS and isinstance(call.func, ast.Attribute)) or name == "CDLL":
            match call.args:
                case [ast.Constant(value=str(library)), *_]:
                    return Opening(library, OS_ERROR)
                case [ast.Constant(), *_] | []:
                    return None  # That is the program itself.
            return Opening(None, OS_ERROR, _words_in(call))
        found = isinstance(call.func, ast.Name) and self._modules.function(module, name)
        if not found or depth >= _DEEPEST_CALL:
            return None
        return self._opening_by(*found, depth)

    def _opening_by(self, module: Module, function: ast.FunctionDef, depth: int) -> Opening | None:
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
        if not any(OPENS_LIBRARIES.search(called_name(call)) for call in calls):
            return None
        for action, passes_on in self._walk(function.body, module, ALL_ERRORS, depth + 1):
            if isinstance(action, Opening) and action.error in passes_on:
                return action._replace(words=(*action.words, *_words_in(function)))
        # torchcodec tries a build for each FFmpeg, and raises after the last.
        if errors := _raised_at_the_end(function.body, frozenset({RUNTIME_ERROR})):
            return Opening(None, min(errors), _words_in(function))
        return None


def _words_in(node: ast.AST) -> tuple[str, ...]:
    values = (inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant))
    return tuple(value for value in values if isinstance(value, str) and len(value) > 4)
