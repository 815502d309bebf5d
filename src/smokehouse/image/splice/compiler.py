"""Bytecode from the image's own Python. Sources go through a pipe, so the engine may be remote."""

import io
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

from smokehouse.errors import Unavailable, tail
from smokehouse.image.contents import PREFIX
from smokehouse.image.context import SCRIPTS
from smokehouse.image.scripts.bytecode import receive, send
from smokehouse.oci.engine import CONTAINER_LABEL


class Compiled(NamedTuple):
    """One batch's bytecode. It waits on disk, since a layer's is written last."""

    spool: IO[bytes]
    offset: int
    sizes: list[int]

    def read(self) -> Iterator[bytes]:
        """For each source, its deflated .pyc and that one's gzip trailer; or nothing."""
        data = io.BytesIO(os.pread(self.spool.fileno(), sum(self.sizes), self.offset))
        return map(data.read, self.sizes)


class Compiler:
    """A container for each worker, started at its first batch. Each ends when its input does."""

    def __init__(self, image_id: Callable[[], str], workers: int) -> None:
        self._image_id = image_id
        self._pool = ThreadPoolExecutor(workers)
        self._room = threading.Semaphore(workers + 1)  # or all sources would wait in memory
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - see close
        self._spooling = threading.Lock()
        self._starting = threading.Lock()
        self._servers: dict[int, subprocess.Popen[bytes]] = {}

    def submit(self, paths_and_sources: Sequence[bytes]) -> Future[Compiled]:
        self._room.acquire()
        future = self._pool.submit(self._compile, paths_and_sources)
        future.add_done_callback(lambda _: self._room.release())
        return future

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for server in self._servers.values():
            server.communicate()
        self._spool.close()

    def _start(self) -> subprocess.Popen[bytes]:
        with self._starting:
            image_id = self._image_id()
        command = ["docker", "run", "--interactive", "--rm", "--network=none", "--read-only"]
        command += ["--log-driver=none", "--pull=never", f"--label={CONTAINER_LABEL}=1"]
        command += ["--env=NVIDIA_VISIBLE_DEVICES=void", f"--entrypoint={PREFIX}/bin/python"]
        command += [image_id, "-I", "-B", "-c", (SCRIPTS / "bytecode.py").read_text("utf-8")]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)

    def _compile(self, items: Sequence[bytes]) -> Compiled:
        worker = threading.get_ident()
        if worker not in self._servers:
            self._servers[worker] = self._start()
        server = self._servers[worker]
        assert server.stdin is not None
        assert server.stdout is not None
        with suppress(BrokenPipeError):
            send(server.stdin, items)
            if 2 * len(results := receive(server.stdout)) == len(items):
                with self._spooling:
                    offset = self._spool.tell()
                    self._spool.writelines(results)
                    self._spool.flush()
                return Compiled(self._spool, offset, list(map(len, results)))
        errors = self._servers.pop(worker).communicate()[1].decode(errors="replace")
        message = f"the container that compiles bytecode stopped:\n{tail(errors, 10)}"
        raise Unavailable(message, "check the engine and its memory, and try again.")
