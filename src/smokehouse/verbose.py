"""What `--verbose` shows: each child command, each request and each cache hit."""

import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from smokehouse.credentials import redact

_LONGEST_ARGUMENT = 200  # A whole script may be one argument.
_OURS = logging.getLogger("smokehouse")
# Every request passes through urllib3, whether it is for an index, a registry or the engine.
_REQUESTS = logging.getLogger("urllib3.connectionpool")


def cache_hit(what: str) -> None:
    _OURS.debug("cached: %s", what)


def _log_child(event: str, details: tuple[Any, ...]) -> None:
    if event != "subprocess.Popen" or not _OURS.isEnabledFor(logging.DEBUG):
        return
    words = []
    for argument in details[1]:
        word = redact(os.fsdecode(argument))
        if len(word) > _LONGEST_ARGUMENT or "\n" in word:
            word = word[:_LONGEST_ARGUMENT].partition("\n")[0] + "..."
        words.append(word)
    _OURS.debug("run: %s", shlex.join(words))


@functools.cache
def _watch_children() -> None:
    """Python's own hook sees every child, so no caller can forget to say so. It is added once."""
    sys.addaudithook(_log_child)


class _Lines(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(record.getMessage())
        if record.name == _OURS.name:
            self._write(text)
        elif not text.startswith(("Starting new", "Resetting dropped")):
            self._write(f"request: {text}")


@contextmanager
def shown(write: Callable[[str], None]) -> Iterator[None]:
    _watch_children()
    handler = _Lines(write)
    for logger in (_OURS, _REQUESTS):
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        for logger in (_OURS, _REQUESTS):
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
