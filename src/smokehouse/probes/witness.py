"""Notes the exceptions and the deaths in a server's processes, which a log gives only as prose.

Each Python of the server loads this file as `sitecustomize`, so it imports nothing of ours. It
changes nothing that the server does. `supervise.py` reads the notes.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import logging
import multiprocessing.process
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

EVENTS = "SMOKEHOUSE_EVENTS"  # the file
# How the groups of plugins' entry points begin, and then the functions that load other plugins.
PLUGINS = "SMOKEHOUSE_PLUGINS"
_LONGEST_CHAIN, _LONGEST_TEXT = 20, 20_000


@functools.cache
def _descriptor(path: str) -> int:
    """It stays open, since a process that has run out of descriptors could open nothing."""
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(event: str, **fields: object) -> None:
    line = json.dumps({"event": event, "pid": os.getpid(), **fields})
    with contextlib.suppress(OSError):
        os.write(_descriptor(os.environ[EVENTS]), f"{line}\n".encode())


def _cause_of(error: BaseException) -> BaseException | None:
    """Wrappers keep the real error as their cause. One that was only being handled is seldom it."""
    inner = list(getattr(error, "exceptions", None) or ())  # an ExceptionGroup's
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):  # pydantic's
        inner = [each.get("ctx", {}).get("error") for each in error.errors()]
    handled = None if error.__suppress_context__ else error.__context__
    inner += [error.__cause__, handled if isinstance(handled, (ImportError, OSError)) else None]
    cause = next((each for each in inner if isinstance(each, BaseException)), None)
    # A failed command says nothing, and its wrapper has the output.
    return None if type(cause).__name__ == "CalledProcessError" else cause


def _chain(error: BaseException, step: Callable[[Any], Any]) -> list[BaseException]:
    chain = [error]
    while len(chain) < _LONGEST_CHAIN and (following := step(chain[-1])) is not None:
        chain.append(following)
    return chain


def _errnos(errors: list[BaseException]) -> Iterator[int]:
    yield from (e.errno for e in errors if isinstance(getattr(e, "errno", None), int))  # type: ignore[attr-defined]
    try:  # Rust and C++ pass on no errno, so the state of the process is asked too.
        for descriptor in os.pipe():
            os.close(descriptor)
    except OSError as exhausted:
        yield exhausted.errno or 0


def note_error(error: BaseException, event: str) -> None:
    causes = _chain(error, _cause_of)
    everything = _chain(error, lambda each: _cause_of(each) or each.__context__)
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for each in causes
        for frame, line in traceback.walk_tb(each.__traceback__)
    ]
    root, text = causes[-1], str(causes[-1])
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT // 2] + text[-_LONGEST_TEXT // 2 :]
    note(
        event,
        kind=type(root).__name__,
        text=text,
        frames=frames,
        module=root.name if isinstance(root, ModuleNotFoundError) else None,
        kinds=sorted({base.__name__ for each in everything for base in type(each).__mro__}),
        errnos=list(_errnos(everything)),
    )


def _noting(event: str, function: Any) -> Any:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            note_error(error, event)
            raise

    return call


def _listen(owner: Any, name: str, listener: Callable[..., object]) -> None:
    """`listener` gets the result of each call, and then its arguments."""
    function = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        with contextlib.suppress(Exception):
            listener(result, *arguments)
        return result

    setattr(owner, name, call)


def _watch_plugins(groups: str) -> None:
    """A server swallows what a plugin raises, both as it is imported and as it is called."""
    load = importlib.metadata.EntryPoint.load

    def load_watched(point: importlib.metadata.EntryPoint) -> Any:
        if not point.group.startswith(groups):
            return load(point)
        plugin = _noting("plugin", load)(point)
        return _noting("plugin", plugin) if isinstance(plugin, types.FunctionType) else plugin

    importlib.metadata.EntryPoint.load = load_watched  # type: ignore[method-assign, assignment]


def _on_log(record: logging.LogRecord, *_: object) -> None:
    if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
        is_of_a_plugin = record.funcName in os.environ[PLUGINS].split()
        note_error(record.exc_info[1], "plugin" if is_of_a_plugin else "logged")


def _on_wait(result: tuple[int, int], *_: object) -> None:
    if result[0] and os.WIFSIGNALED(result[1]):
        note("death", child=result[0], signal=os.WTERMSIG(result[1]))


def _on_kill(_: None, pid: int, signal: int) -> None:
    if signal:  # 0 only asks whether it lives.
        note("kill", child=pid, signal=signal)


def watch() -> None:
    _descriptor(os.environ[EVENTS])
    _listen(sys, "excepthook", lambda _, _kind, error, _frames: note_error(error, "fatal"))
    _listen(threading, "excepthook", lambda _, of: note_error(of.exc_value, "logged"))
    _listen(logging.Logger, "makeRecord", _on_log)
    _listen(os, "waitpid", _on_wait)
    _listen(os, "kill", _on_kill)
    process: Any = multiprocessing.process.BaseProcess
    process.run = _noting("fatal", process.run)
    _watch_plugins(os.environ[PLUGINS].split()[0])


if __name__ == "sitecustomize":
    if EVENTS in os.environ:
        watch()
    # The stack may have one of its own, which this one hides.
    sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)
