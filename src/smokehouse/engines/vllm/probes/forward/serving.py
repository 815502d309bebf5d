"""The image's own entrypoint serves a model over HTTP, and stops on SIGTERM."""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.forward.model import CPU_CACHE, ENGINE, ON_GPU
from smokehouse.probes.forward import tiny_models
from smokehouse.probes.forward.tiny_models import Completion
from smokehouse.probes.outcome import Failed, NotRun, death, doing

GRACE_SECONDS = 30  # what Kubernetes gives a pod before it kills it
_READ_THE_LOG = "read the server's output in this check's log."


class Server:
    def __init__(self, command: list[str], is_gpu: bool) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        # The entrypoint must find its own temporary folder on a read-only root.
        environment = {name: value for name, value in os.environ.items() if name != "TMPDIR"}
        environment = {**({} if is_gpu else CPU_CACHE), **environment}
        self._key = environment.get("VLLM_API_KEY", "")
        self._lines: deque[str] = deque(maxlen=400)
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
            self._lines.append(line)
            print(line, end="", flush=True)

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
                if self.ask("/health")[0] == 200:
                    return
            time.sleep(0.2)
        self._reader.join(5)
        if self.process.returncode == -9:
            raise NotRun("the server was killed from outside, most likely for lack of memory.")
        errors = re.findall(r"(?m)(?:smokehouse|\w+Error|error): .*", "".join(self._lines))
        cause = " ".join(list(dict.fromkeys(errors))[-3:])[:1500]
        raise Failed(f"the server {death(self.process.returncode)}. {cause}".strip(), _READ_THE_LOG)

    def complete(self, **request: Any) -> dict[str, Any]:
        doing("waiting for a completion")
        status, body = self.ask("/v1/completions", {"model": "probe", "temperature": 0, **request})
        if status != 200:
            text = body[:500].decode(errors="replace")
            raise Failed(f"the server answers a completion with {status}: {text}", _READ_THE_LOG)
        return dict(json.loads(body)["choices"][0])

    def stop(self) -> None:
        doing("waiting for the server to stop")
        if self.process.poll() is not None:
            raise Failed(f"the server {death(self.process.returncode)} unasked.", _READ_THE_LOG)
        self.process.terminate()
        # Its output ends when the last of its workers has gone.
        self._reader.join(GRACE_SECONDS)
        if self._reader.is_alive():
            fix = "let the entrypoint `exec` the server, and read its output in the log."
            raise Failed(f"the server still runs {GRACE_SECONDS} s after SIGTERM.", fix)
        if (status := self.process.wait()) not in (0, -15):
            raise Failed(f"after SIGTERM the server {death(status)}.", _READ_THE_LOG)


@contextlib.contextmanager
def _serving(arguments: list[str], expect: dict[str, Any]) -> Iterator[Server]:
    if not os.statvfs(sys.prefix).f_flag & os.ST_RDONLY or os.getuid() != expect["uid"]:
        raise NotRun(f"needs a container with a read-only root, run as UID {expect['uid']}.")
    server = Server([*expect["entrypoint"], *arguments], bool(expect["capability"]))
    server.wait_until_ready()
    yield server
    server.stop()


def serve_arguments(folder: Path, expect: dict[str, Any]) -> list[str]:
    """Nothing turns off compilation or CUDA graphs, which a real server has on."""
    settings = {"dtype": expect["dtype"], **ENGINE, **(ON_GPU if expect["capability"] else {})}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags = [flag.removesuffix("=True") for flag in flags]
    return [str(folder), *flags, "--return-tokens-as-token-ids"]


def _tiny_model(expect: dict[str, Any]) -> str:
    model, folder = tiny_models.make_model("llama"), Path(tempfile.mkdtemp())
    model.write(folder)
    completions = []
    with _serving(serve_arguments(folder, expect), expect) as server:
        for prompt in tiny_models.prompts():
            answer = server.complete(
                prompt=prompt,
                max_tokens=tiny_models.NEW_TOKENS,
                logprobs=tiny_models.TOP,
                ignore_eos=True,
            )["logprobs"]
            top = [{_id(t): p for t, p in step.items()} for step in answer["top_logprobs"]]
            completions.append(Completion(prompt, list(map(_id, answer["tokens"])), top))
    subject = f"llama in {expect['dtype']}, served by the entrypoint,"
    verdict = tiny_models.judge(
        subject, model, completions, expect["dtype"], bool(expect["capability"])
    )
    return f"{verdict} SIGTERM stopped it."


def _id(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _own_model(own: dict[str, Any], expect: dict[str, Any]) -> str:
    if expect["capability"] and len(expect["cards"]) < own["gpus"]:
        raise NotRun(
            f"needs {own['gpus']} cards of {expect['target']}, and has {len(expect['cards'])}."
        )
    with _serving([own["folder"], *own["args"]], expect) as server:
        answer = server.complete(prompt=own["prompt"], max_tokens=32, logprobs=1)
    text, scores = answer["text"], answer["logprobs"]["token_logprobs"]
    # vLLM reports an impossible token as -9999.
    if not scores or not all(s is not None and math.isfinite(s) and s > -9999 for s in scores):
        raise Failed(f"the completion {text!r} has no sound log-probabilities.", _READ_THE_LOG)
    if own["expect"] not in text:
        fix = "check the model and its `args` on this target, or correct `expect`."
        raise Failed(f"the completion {text!r} lacks {own['expect']!r}.", fix)
    unjudged = "" if own["expect"] else " With no `expect`, its sense is not judged."
    return f"it completes the prompt with {text!r}, and SIGTERM stopped it.{unjudged}"


def run(expect: dict[str, Any]) -> str:
    return _own_model(expect["model"], expect) if "model" in expect else _tiny_model(expect)
