"""How a probe ends, and how an exception becomes a cause that a person can act on."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from .cuda_errors import fix_for_error

DOING = "SMOKEHOUSE_PROBE_DOING"
_PIN_OTHERS = (
    "pin the packages named here to releases that work together, or move `as-of` nearer to this "
    "vLLM's release."
)


class Failed(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


class NotRun(Exception):
    """The probe could not tell either way."""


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
    if not re.search(
        r"(?i)backend .* is not valid|no valid attention backend|no operator found", text
    ):
        return None
    if "ImportError" in text:
        return "add the backend's package to the stack, or neither promise nor force that backend."
    return "neither promise nor force that backend on this target, or take it out of `targets`."


def explain(error: BaseException, subject: str, package: str) -> Failed:
    """The failure for an error that was raised while loading `subject`, a part of `package`."""
    error = root_cause(error)
    text = re.sub(r"/\S*/site-packages/", "", str(error))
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
    if isinstance(error, ModuleNotFoundError):
        return Failed(
            f"{subject} needs the module {error.name}, which is not installed.",
            "add its package to the stack, or take it out of `omit`; then lock and build again.",
        )
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if "site-packages/" in f.filename
    ]
    place = ""
    if frames:
        place = f" ({frames[-1].filename.rpartition('site-packages/')[2]}:{frames[-1].lineno})"
    return Failed(
        f"{subject} raised {type(error).__name__}: {text[:1000]}{place}",
        fix_for_error(text) or _fix_for_backend(text) or _PIN_OTHERS,
    )
