"""Cleaning up after a command that is killed outright, and so runs no `finally`."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

_UNLESS_TOLD = 'read -r _ || exec "$@"'


@contextmanager
def if_killed(*command: object) -> Iterator[int]:
    """Runs `command` if this process dies within the block.

    A child that is given the yielded descriptor delays the command until it too has ended.
    """
    with subprocess.Popen(
        ["sh", "-c", _UNLESS_TOLD, "watchdog", *map(str, command)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to our process group must spare it.
    ) as watchdog:
        pipe = cast(IO[bytes], watchdog.stdin)
        try:
            yield pipe.fileno()
        finally:
            with suppress(BrokenPipeError):
                pipe.write(b"\n")
