"""How a probe ends, and how an exception becomes a cause that a person can act on."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .cuda_errors import fix_for_error

DOING = "SMOKEHOUSE_PROBE_DOING"
_PIN_OTHERS = (
    "pin the packages named here to releases that work together, or move `as-of` nearer to this "
    "vLLM's release."
)
# Where packages are installed, and what pydantic and torch add to their errors.
_NOISE = re.compile(
    r"/\S*-packages/|, input_value=.*(?=\])|For further information visit \S+"
    r"| Of the allocated memory .*"
)
_ADD_THE_BACKEND = (
    "add the backend's package to the stack, or neither promise nor force that backend."
)


class Failed(Exception):
    def __init__(self, cause: str, fix: str, found: dict[str, Any] | None = None) -> None:
        super().__init__(cause)
        self.fix, self.found = fix, found or {}


class NotRun(Exception):
    """The probe could not tell either way."""


class Raised(NamedTuple):
    """An exception, from this process or from another's traceback."""

    kind: str
    text: str
    place: str = ""  # its innermost frame in an installed package, as file:line
    code: str = ""  # that line
    uses_the_card: bool = False  # whether it is known to come from a process that does

    def __str__(self) -> str:
        # A build's output is mostly commands, and a bare `assert` has no words but its own.
        text = first_errors(self.text) if "build failed" in self.text[:100] else self.text
        text = shortened(text, 1000) or (self.code and f"`{self.code}` failed")
        return f"{self.kind}: {text}" + (f" ({self.place})" if self.place else "")


def shortened(text: str, most: int) -> str:
    """One line. A compiler puts its verdict after the source, so both ends are kept."""
    text = " ".join(_NOISE.sub("", text).split())
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} ... {text[-most // 2 :]}"


class Seen(NamedTuple):
    """A pass."""

    detail: str
    found: dict[str, Any] = {}  # noqa: RUF012 - for later probes of this target, and for its cell
    limit: str | None = None  # what the cell cannot do, and was not promised
    backend: str | None = None  # the one that really ran


def per_target() -> None:
    """Say that this probe's answer holds for its own target alone."""
    Path(os.environ[DOING]).with_name("asked").touch()


def was_per_target() -> bool:
    return Path(os.environ[DOING]).with_name("asked").exists()


def first_errors(output: str) -> str:
    """The lines of a compiler's output that say what is wrong."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    pattern = r"error\b|fatal|cannot find|not found|No such file"
    telling = [line for line in lines if len(line) < 400 and re.search(pattern, line, re.I)]
    return " ".join(list(dict.fromkeys(telling))[:3] or lines[-1:])[:600]


def doing(activity: str) -> None:
    """Leave word of the current step, in case the process dies or hangs in it."""
    Path(os.environ[DOING]).write_text(activity, encoding="utf-8")


def death(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"died of {signal.Signals(-returncode).name}"


def root_cause(error: BaseException) -> BaseException:
    """Wrappers such as torch's "Could not load this library" keep the real error as the cause."""
    while True:
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None or not (error.__cause__ or isinstance(cause, (ImportError, OSError))):
            return error
        error = cause


def demangled(symbols: list[str], *options: str) -> list[str]:
    if not (symbols and shutil.which("c++filt")):
        return symbols
    command = ["c++filt", "--no-recurse-limit", *options]
    return subprocess.check_output(command, input="\n".join(symbols), text=True).splitlines()


def _fix_for_backend(text: str) -> str | None:
    if re.search(r"(?i)flashinfer.{0,30}(not found|not installed|not available)", text):
        return _ADD_THE_BACKEND
    if re.search(r"FA\d is unavai|'_OpNamespace' '\w+' object has no attribute", text):
        return "install a wheel whose libraries are whole, and were built with its Python files."
    refusals = r"backend .* is not valid|no valid attention backend|no operator found"
    if not re.search(rf"(?i){refusals}|only supports? \w+ GPUs", text):
        return None
    if "ImportError" in text:
        return _ADD_THE_BACKEND
    return "neither promise nor force that backend on this target, or take it out of `targets`."


def as_raised(error: BaseException) -> Raised:
    frames = traceback.extract_tb(error.__traceback__)
    installed = [frame for frame in frames if "-packages/" in frame.filename]
    if not installed:
        return Raised(type(error).__name__, str(error))
    last = installed[-1]
    place = f"{last.filename.rpartition('-packages/')[2]}:{last.lineno}"
    return Raised(type(error).__name__, str(error), place, last.line or "")


def explain(error: BaseException, subject: str, package: str) -> Failed:
    """The failure for an error that was raised while loading `subject`, a part of `package`."""
    return diagnose(as_raised(root_cause(error)), subject, package)


def diagnose(raised: Raised, subject: str, package: str, logged: Sequence[str] = ()) -> Failed:
    """`logged` has the errors that the stack reported earlier, and went on from."""
    text = re.sub(r"/\S*-packages/", "", raised.text)
    if found := re.search(r"(\S+): undefined symbol: (\w+)", text):
        file, symbol = found[1], demangled([found[2]])[0]
        cause = f"{file} needs {symbol}, which no loaded library has."
        if re.search(r"c10|torch|at::|_ZNK?2at", symbol):
            return Failed(
                f"{cause} It was built for another torch.",
                f"pin {package} and torch to releases that were built for each other; "
                "a pin left out follows what vLLM declares.",
            )
        fix = f"pin a build of {package} that matches the stack's libraries."
        return Failed(cause, fix_for_error(text) or fix)
    if found := re.search(r"(\S+): cannot open shared object file", text):
        return Failed(
            f"{subject} needs {found[1]}, which the image lacks.",
            f"add the package that has it to `packages` or `apt`, or pin a build of {package} "
            "for this stack's CUDA.",
        )
    if found := re.match(r"No module named '([\w.]+)'", text):
        return Failed(
            f"{subject} needs the module {found[1]}, which is not installed.",
            "add its package to the stack, or take it out of `omit`; then lock and build again.",
        )
    cause = f"{subject} raised {raised}"
    if logged:
        cause += f" Before that it logged: {shortened(' '.join(dict.fromkeys(logged)), 600)}"
    return Failed(cause, fix_for_error(text) or _fix_for_backend(cause) or _PIN_OTHERS)
