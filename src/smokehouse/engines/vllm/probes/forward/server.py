"""A running `vllm serve`: started by a command, asked over HTTP, and stopped by SIGTERM."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import threading
import time
from typing import Any

from smokehouse.engines.vllm.probes.forward.model import CPU_CACHE
from smokehouse.engines.vllm.probes.forward.server_log import ServerLog
from smokehouse.engines.vllm.probes.forward.startup import Startup, read_startup
from smokehouse.probes.outcome import Failed, NotRun, death, diagnose, doing
from smokehouse.virtual_gpu import log as card_log

GRACE_SECONDS = 30  # what Kubernetes gives a pod before it kills it
READ_THE_LOG = "read the server's output in this check's log."


class Server:
    def __init__(self, command: list[str], is_gpu: bool) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        environment = {**({} if is_gpu else CPU_CACHE), **os.environ}
        if os.statvfs("/").f_flag & os.ST_RDONLY and "serve" not in command[:2]:
            del environment["TMPDIR"]  # The entrypoint must find a temporary folder by itself.
        self._key = environment.get("VLLM_API_KEY", "")
        self.log = ServerLog()
        self.is_on_virtual_card = card_log.VARIABLE in environment
        self.is_abandoned = False
        self.process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={self.port}", "--served-model-name=probe"],
            env=environment,
            cwd=environment["HOME"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        # At a deadline both get SIGABRT, and this process must live to pass on the server's stack.
        signal.signal(signal.SIGABRT, lambda *_: time.sleep(GRACE_SECONDS))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.log.read(line)
            print(line, end="", flush=True)

    @property
    def startup(self) -> Startup:
        return read_startup("\n".join(self.log.lines))

    def ask(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
            connection.request(
                "POST" if body else "GET", path, json.dumps(body) if body else None, headers
            )
            response = connection.getresponse()
            return response.status, response.read()

    def wait_until_ready(self) -> None:
        doing("waiting for the server to start")
        while self.process.poll() is None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                status, _ = self.ask("/health")
                if status == 200:
                    return
                if status == 500:  # It is up, and waiting will not mend it.
                    raise self.failure("the server answers /health with 500.")
            time.sleep(0.2)
        self._reader.join(5)
        if self.process.returncode == -9:
            raise NotRun("the server was killed from outside, most likely for lack of memory.")
        raise self.failure(f"the server {death(self.process.returncode)}.")

    def failure(self, symptom: str) -> Failed:
        self._reader.join(2)  # for the cause to reach the log
        if not (errors := self.log.errors()):
            return Failed(symptom, READ_THE_LOG)
        if errors[0].kind == "smokehouse":  # The entrypoint gives its own fix.
            return Failed(f"{symptom} {errors[0]}", READ_THE_LOG)
        cause = diagnose(errors[0], "It", "vllm", self.log.complaints)
        others = "".join(f"\nIt also raised {error}" for error in errors[1:3])
        found = {"raised": errors[0]._asdict()}
        return Failed(f"{symptom} {cause}{others}", cause.fix, found)

    def answer(self, subject: str, path: str, request: dict[str, Any] | None = None) -> bytes:
        doing(f"waiting for {subject}")
        self.log.forget_errors()
        try:
            status, body = self.ask(path, request and {"model": "probe", **request})
        except (OSError, http.client.HTTPException) as error:
            status, body = 0, repr(error).encode()
        if status != 200:
            text = body[:500].decode(errors="replace")
            raise self.failure(f"the server answers {subject} with {status or 'nothing'}: {text}")
        return body

    def complete(self, **request: Any) -> dict[str, Any]:
        body = self.answer("a completion", "/v1/completions", {"temperature": 0, **request})
        return dict(json.loads(body)["choices"][0])

    def abandon(self) -> None:
        """How it ends is no longer judged."""
        self.is_abandoned = True
        self.process.kill()

    def stop(self) -> None:
        if self.is_abandoned:
            return
        doing("waiting for the server to stop")
        if self.process.poll() is not None:
            raise Failed(f"the server {death(self.process.returncode)} unasked.", READ_THE_LOG)
        self.process.terminate()
        # Its output ends when the last of its workers has gone.
        self._reader.join(GRACE_SECONDS)
        if self._reader.is_alive():
            fix = "let the entrypoint `exec` the server, and read its output in the log."
            raise Failed(f"the server still runs {GRACE_SECONDS} s after SIGTERM.", fix)
        if (status := self.process.wait()) not in (0, -15):
            raise Failed(f"after SIGTERM the server {death(status)}.", READ_THE_LOG)
