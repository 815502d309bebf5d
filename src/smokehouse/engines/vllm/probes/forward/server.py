"""A running `vllm serve`: started by a command, asked over HTTP, and stopped by SIGTERM."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.forward.model import CPU_CACHE
from smokehouse.engines.vllm.probes.installed_vllm import layout
from smokehouse.portable.wording import death
from smokehouse.probes import witness
from smokehouse.probes.outcome import Account, Mismatch, doing
from smokehouse.run.protocol import Known, Startup

_OLD_NAMES = {"Flash Attention": "FLASH_ATTN", "Triton": "TRITON_ATTN"}
GRACE_SECONDS = 30  # what Kubernetes gives a pod before it kills it


def read_startup(log: str, patterns: Mapping[str, str]) -> Startup:
    """Of several cards, the fullest counts."""
    found = {name: re.findall(pattern, log) for name, pattern in patterns.items()}
    weights = max(map(float, found["weights"]), default=None)
    cache = min(map(float, found["grown-cache"] or found["cache"]), default=None)
    tokens = context = None
    for length, times in found["concurrency"][:1]:
        context = int(length.replace(",", ""))
        tokens = int(context * float(times))
    backend = next(map("".join, reversed(found["backend"])), None)
    return Startup(
        backend=backend and _OLD_NAMES.get(backend, backend.upper().replace(" ", "_")),
        dtype=next(iter(found["dtype"]), None),
        weights=None if weights is None else int(weights * 2**30),
        cache=None if cache is None else int(cache * 2**30),
        tokens=next(map(int, found["fitting-context"]), tokens),
        context=context,
        step=next(map(int, found["step"]), None),
        tasks=next(reversed(found["tasks"]), None),
        takes_all=bool(found["takes-all"]),
    )


def _environment(command: list[str], known: Known) -> dict[str, str]:
    environment = {**({} if known.capability else CPU_CACHE), **os.environ}
    if os.statvfs("/").f_flag & os.ST_RDONLY and "serve" not in command[:2]:
        del environment["TMPDIR"]  # The entrypoint must find a temporary folder by itself.
    folder = tempfile.mkdtemp()
    Path(folder, "sitecustomize.py").write_bytes(Path(witness.__file__).read_bytes())
    paths = filter(None, (folder, environment.get("PYTHONPATH")))
    plugins = " ".join(layout()["plugins"])
    return environment | {"PYTHONPATH": ":".join(paths), witness.PLUGINS: plugins}


class Server:
    def __init__(self, command: list[str], known: Known, key: str | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.known, self._key = known, key or os.environ.get("VLLM_API_KEY", "")
        self._lines: list[str] = []
        self.process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={self.port}", "--served-model-name=probe"],
            env=_environment(command, known),
            cwd=os.environ["HOME"],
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
            self._lines.append(line)
            print(line, end="", flush=True)

    @property
    def startup(self) -> Startup:
        return read_startup("".join(self._lines), layout()["figures"])

    def _exchange(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        """The status is 0 if no answer came."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            try:
                text = json.dumps({"model": "probe", **body}) if body else None
                connection.request("POST" if body else "GET", path, text, headers)
                response = connection.getresponse()
                return response.status, response.read()
            except (OSError, http.client.HTTPException) as error:
                return 0, repr(error).encode()

    def wait_until_ready(self) -> None:
        doing("waiting for the server to start")
        while self.process.poll() is None:
            status, _ = self._exchange("/health")
            if status == 200:
                return
            if status == 500:  # It is up, and waiting will not mend it.
                raise self.failure("the server answers /health with 500.", status)
            time.sleep(0.2)
        self._reader.join(5)
        last_words = "".join(self._lines[-1:]).strip()[:500]
        raise self.failure(f"the server {death(self.process.returncode)}.", last_words=last_words)

    def failure(self, symptom: str, status: int | None = None, last_words: str = "") -> Mismatch:
        self._reader.join(2)  # A server whose engine has died takes a moment to notice.
        events = Path(os.environ[witness.EVENTS]).read_bytes()
        if last_words and b'"fatal"' not in events:  # argparse and the entrypoint raise nothing.
            symptom += f" It said: {last_words}"
        facts = Account(startup=self.startup, exit_status=self.process.poll(), http_status=status)
        return Mismatch(symptom, None, facts)

    def answer(self, subject: str, path: str, request: dict[str, Any] | None = None) -> bytes:
        doing(f"waiting for {subject}")
        if self.process.poll() is None:
            witness.note("outlived")  # Earlier errors are no cause of what comes next.
        status, body = self._exchange(path, request)
        if status != 200:
            text = body[:500].decode(errors="replace")
            symptom = f"the server answers {subject} with {status or 'nothing'}: {text}"
            raise self.failure(symptom, status)
        return body

    def complete(self, **request: Any) -> dict[str, Any]:
        body = self.answer("a completion", "/v1/completions", {"temperature": 0, **request})
        return dict(json.loads(body)["choices"][0])

    def stop(self) -> None:
        doing("waiting for the server to stop")
        if self.process.poll() is not None:
            raise self.failure(f"the server {death(self.process.returncode)} unasked.")
        self.process.terminate()
        # Its output ends when the last of its workers has gone.
        self._reader.join(GRACE_SECONDS)
        if self._reader.is_alive():
            fix = "let the entrypoint `exec` the server, and read its output in the log."
            raise Mismatch(f"the server still runs {GRACE_SECONDS} s after SIGTERM.", fix)
        if (status := self.process.wait()) not in (0, -15):
            raise self.failure(f"after SIGTERM the server {death(status)}.")
