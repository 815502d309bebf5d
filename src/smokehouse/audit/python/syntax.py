"""Whether a module parses on the stack's Python, which may be another than ours."""

import ast
import subprocess
import symtable
import sys
import warnings
from functools import lru_cache
from typing import NamedTuple

from smokehouse.audit.python.modules import Module
from smokehouse.hardware.systems import numbers
from smokehouse.pythons import find_python


class Unparsed(NamedTuple):
    text: str
    is_certain: bool


@lru_cache(maxsize=2**13)  # Every target asks again.
def syntax_error(module: Module, python: str) -> Unparsed | None:
    text, wanted = module.package.text_of(module.path).removeprefix("\ufeff"), numbers(python)
    try:
        with warnings.catch_warnings(action="ignore"):
            if wanted < sys.version_info[:2]:
                ast.parse(text, feature_version=wanted[1])
            else:
                symtable.symtable(text, module.path, "exec")  # which is several times faster
    except (SyntaxError, ValueError) as error:
        if wanted <= sys.version_info[:2]:
            return Unparsed(str(error), True)
        if not (program := find_python(python)):
            return Unparsed(str(error), False)
        command = [program, "-I", "-c", "import ast, sys; ast.parse(sys.stdin.buffer.read())"]
        done = subprocess.run(command, input=text.encode(), capture_output=True)
        return Unparsed(str(error), True) if done.returncode else None
    except (RecursionError, MemoryError):  # These are the parser's limits, and differ by version.
        pass
    return None
