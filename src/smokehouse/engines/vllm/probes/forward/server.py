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
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Union

from smokehouse.engines.vllm.probes.forward.model import CPU_CACHE
from smokehouse.engines.vllm.probes.installed_vllm import layout
from smokehouse.portable.wording import death
from smokehouse.probes import witness
from smokehouse.probes.outcome import Account, Mismatch, doing
from smokehouse.run.protocol import Known, Startup

_OLD_NAMES = {"Flash Attention": "FLASH_ATTN", "Triton": "TRITON_ATTN"}
_GUESTS = Path(__file__).with_name("guests")  # modules that a flag can make the server import
NAME = "probe"  # that the model is served by
_SECONDS_TO_EXIT = 5
GRACE_SECONDS = 30  # what Kubernetes gives a pod before it kills it


class Form(NamedTuple):
    """A request that uploads a recording."""

    sound: bytes
    fields: dict[str, str]

    def encoded(self) -> tuple[str, bytes]:
        start = '--part\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'.format
        fields = {"model": NAME, **self.fields}
        text = "".join(f"{start(name, '')}{value}\r\n" for name, value in fields.items())
        text += start("file", '; filename="sound.wav"')
        content = text.encode() + self.sound + b"\r\n--part--\r\n"
        return "multipart/form-data; boundary=part", content


Body = Union[dict[str, Any], Form, None]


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
    paths = filter(None, (folder, environment.get("PYTHONPATH"), str(_GUESTS)))
    plugins = " ".join(layout()["plugins"])
    return environment | {"PYTHONPATH": ":".join(paths), witness.PLUGINS: plugins}


class Server:
    def __init__(
        self, command: list[str], known: Known, key: str | None = None, folder: Path | None = None
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.known, self._key = known, key or os.environ.get("VLLM_API_KEY", "")
        self._lines: list[str] = []
        self.process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={self.port}", f"--served-model-name={NAME}"],
            env=_environment(command, known),
            cwd=folder or os.environ["HOME"],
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

    @contextlib.contextmanager
    def sent(self, path: str, body: Body = None) -> Iterator[http.client.HTTPConnection]:
        """A client that leaves this before the answer has come drops its request."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        content = None
        if isinstance(body, Form):
            headers["Content-Type"], content = body.encoded()
        elif body:
            content = json.dumps({"model": NAME, **body}).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, content, headers)
            yield connection

    def exchange(self, path: str, body: Body = None, drops: bool = False) -> tuple[int, bytes]:
        """The status is 0 if no answer came. A client that drops a stream reads its first line."""
        try:
            with self.sent(path, body) as connection:
                response = connection.getresponse()
                return response.status, response.readline() if drops else response.read()
        except (OSError, http.client.HTTPException) as error:
            return 0, repr(error).encode()

    @property
    def tasks(self) -> list[str]:
        """Early releases name none."""
        return re.findall(r"\w+", self.startup.tasks or "") or ["generate"]

    def _has_outlived_its_engine(self) -> bool:
        """vLLM 0.35 neither starts nor ends if its engine dies in the last step of its start."""
        if b'"kind": "EngineDeadError"' not in Path(os.environ[witness.EVENTS]).read_bytes():
            return False
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_EXIT)
        return self.process.poll() is None

    def wait_until_ready(self) -> None:
        doing("waiting for the server to start")
        while self.process.poll() is None:
            status, _ = self.exchange("/health")
            if status == 200:
                return
            if status == 500:  # It is up, and waiting will not mend it.
                raise self.failure("the server answers /health with 500.", status)
            if self._has_outlived_its_engine():
                raise self.failure("the server's engine died as it started.")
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

    def answer(self, subject: str, path: str, request: Body = None, drops: bool = False) -> bytes:
        doing(f"waiting for {subject}")
        if self.process.poll() is None:
            witness.note("outlived")  # Earlier errors are no cause of what comes next.
        return self.accepted(subject, *self.exchange(path, request, drops))

    def accepted(self, subject: str, status: int, body: bytes) -> bytes:
        if status != 200:
            text = body[:500].decode(errors="replace")
            symptom = f"the server answers {subject} with {status or 'nothing'}: {text}"
            raise self.failure(symptom, status)
        return body

    def require(self, is_right: object, fault: str) -> None:
        if not is_right:
            raise self.failure(fault)

    def events(self, subject: str, path: str, request: dict[str, Any]) -> list[dict[str, Any]]:
        """Of a whole stream, which has the status 200 before it can fail."""
        text = self.answer(subject, path, {**request, "stream": True}).decode()
        lines = re.findall(r"(?m)^data: (.*)", text)
        self.require(lines[-1:] == ["[DONE]"], f"{subject} ends with {text[-300:]!r}.")
        chunks = [json.loads(line) for line in lines[:-1]]
        choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
        has_ended = any(choice.get("finish_reason") for choice in choices)
        self.require(has_ended, f"{subject} breaks off: {text[-500:]}")
        return choices

    def metric(self, name: str) -> float | None:
        """The sum over all engines. There is none if the server keeps no statistics."""
        text = self.accepted("/metrics", *self.exchange("/metrics")).decode()
        values = re.findall(rf"(?m)^vllm:{name}(?:\{{.*\}})? (\S+)", text)
        return sum(map(float, values)) if values else None

    def complete(self, **request: Any) -> dict[str, Any]:
        body = self.answer("a completion", "/v1/completions", {"temperature": 0, **request})
        return dict(json.loads(body)["choices"][0])

    def end(self) -> None:
        """For a server of our own settings, whose way of stopping says nothing of the user's."""
        doing("waiting for the server to stop")
        if self.process.poll() is not None:
            raise self.failure(f"the server {death(self.process.returncode)} unasked.")
        self.process.terminate()
        # Its output ends when the last of its workers has gone.
        self._reader.join(GRACE_SECONDS)

    def stop(self) -> None:
        self.end()
        if self._reader.is_alive():
            fix = "let the entrypoint `exec` the server, and read its output in the log."
            raise Mismatch(f"the server still runs {GRACE_SECONDS} s after SIGTERM.", fix)
        if (status := self.process.wait()) not in (0, -15):
            raise self.failure(f"after SIGTERM the server {death(status)}.")
