"""The requests that clients make of a server. An answer's form is judged, and not its sense."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Sized
from dataclasses import replace
from typing import Any

from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.probes.forward.model_folder import ModelFolder
from smokehouse.probes.outcome import Account, CannotTell, Mismatch

BATCH_TOKENS = 128  # what the server takes in one step
_LONG_PROMPT = "0123456789" * 20  # a token for each digit
_GREETING = [{"role": "user", "content": "Name a number."}]
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
_LIMITS_OF_PICTURES = ("--limit-mm-per-prompt", "--language-model-only")
_GREY_PICTURE = b"P6 64 64 255 " + bytes([128]) * 3 * 64 * 64
_LARGEST_STEP = 8192  # of vLLM's defaults, which go by the card
_SHORT = {"max_tokens": 4, "ignore_eos": True}


def _require(server: Server, is_right: object, fault: str) -> None:
    if not is_right:
        raise server.failure(fault)


def _complete(server: Server, subject: str, prompt: object, **sampling: float) -> int:
    """Returns the number of the prompt's tokens."""
    request = {"prompt": prompt, **_SHORT, **sampling}
    usage = json.loads(server.answer(subject, "/v1/completions", request))["usage"]
    count = usage["completion_tokens"]
    _require(server, count == 4, f"{subject} has {count} tokens.")
    return int(usage["prompt_tokens"])


def _stream_a_chat(server: Server, subject: str, messages: object) -> None:
    """At no temperature, since a parser of the model's replies may refuse random tokens."""
    request = {"messages": messages, "stream": True, "temperature": 0, **_SHORT}
    text = server.answer(subject, "/v1/chat/completions", request).decode()
    events = re.findall(r"(?m)^data: (.*)", text)
    _require(server, events[-1:] == ["[DONE]"], f"{subject} ends with {text[-300:]!r}.")
    # A stream has the status 200 before it can fail.
    chunks = [json.loads(event) for event in events[:-1]]
    endings = [choice["finish_reason"] for chunk in chunks for choice in chunk.get("choices", ())]
    _require(server, "length" in endings, f"{subject} breaks off: {text[-500:]}")


def _ask_for_an_integer(server: Server) -> str:
    request = {"messages": _GREETING, "max_tokens": 4, "temperature": 0, "response_format": _SCHEMA}
    try:
        answer = json.loads(server.answer("a JSON schema", "/v1/chat/completions", request))
    except Mismatch as failure:  # The server refuses a token that its grammar did not allow.
        failure.account = replace(failure.account, rests_on_numbers=True)
        raise
    return str(answer["choices"][0]["message"]["content"] or "")


def _keep_to_a_schema(server: Server) -> None:
    if not re.fullmatch(r"\s*-?\d+\s*", text := _ask_for_an_integer(server)):
        raise Mismatch(
            f"asked for a JSON integer, it says {text!r}.", None, Account(rests_on_numbers=True)
        )


def _sample_and_chat(server: Server) -> None:
    _complete(server, "a sampled completion", "Hello", temperature=0.8, top_p=0.9, top_k=20)
    _stream_a_chat(server, "a streamed chat", _GREETING)


def _read_metrics(server: Server) -> str:
    server.answer("/health", "/health")
    return server.answer("/metrics", "/metrics").decode()


def _send_twice(server: Server, prompt: Sized) -> str:
    for subject in ("a long prompt", "the long prompt again"):
        tokens = _complete(server, subject, prompt)
        _require(server, tokens >= len(prompt), f"{subject} has only {tokens} tokens.")
    metrics = _read_metrics(server)
    hits = re.search(r"(?m)^vllm:(?:gpu_)?prefix_cache_hits\w*_total\S* ([1-9]\d*)", metrics)
    cached = hits[1] if hits else "none"
    return f"It took a prompt of {len(prompt):,} tokens twice, with {cached} from the prefix cache."


def converse(server: Server) -> str:
    """With the built-in model, whose answers are known."""
    _sample_and_chat(server)
    _keep_to_a_schema(server)
    metrics = _read_metrics(server)
    _require(server, re.search(r"(?m)^vllm:", metrics), "/metrics has none of vLLM's own.")
    answered = "a sampled completion, a streamed chat, a JSON schema, /health and /metrics"
    return f"It answered {answered}. {_send_twice(server, _LONG_PROMPT)}"


def _show_a_picture(server: Server, arguments: list[str]) -> bool:
    """False if the server's arguments allow none."""
    address = f"data:image/x-portable-pixmap;base64,{base64.b64encode(_GREY_PICTURE).decode()}"
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": address}}]
    parts.append({"type": "text", "text": "Name its colour."})
    try:
        _stream_a_chat(server, "a chat with a picture", [{"role": "user", "content": parts}])
    except Mismatch as failure:
        is_limited = any(a.replace("_", "-").startswith(_LIMITS_OF_PICTURES) for a in arguments)
        if not (is_limited and failure.account.http_status == 400):
            raise
        return False
    return True


def _generate(
    server: Server, model: ModelFolder, served: list[dict[str, Any]], arguments: list[str]
) -> list[str]:
    _sample_and_chat(server)
    answered = ["a sampled completion", "a streamed chat"]
    if "vision_config" in model.config and _show_a_picture(server, arguments):
        answered.append("a picture")
    for adapter in served[1:]:
        request = {"model": adapter["id"], "prompt": "Hello", **_SHORT}
        server.answer(f"the adapter {adapter['id']}", "/v1/completions", request)
        answered.append(f"the adapter {adapter['id']}")
    _ask_for_an_integer(server)  # Its text is not judged, since a model may reason first.
    return [*answered, "a JSON schema"]


def converse_with_any_model(server: Server, model: ModelFolder, arguments: list[str]) -> str:
    served = json.loads(server.answer("/v1/models", "/v1/models"))["data"]
    tasks = server.startup.tasks or ""
    generates = not tasks or "generate" in tasks
    if generates:
        answered = _generate(server, model, served, arguments)
    elif "'embed'" in tasks:
        server.answer("an embedding", "/v1/embeddings", {"input": "Hello"})
        answered = ["an embedding"]
    else:
        raise CannotTell(f"the server starts, but no request is known for the tasks {tasks}.")
    _read_metrics(server)
    detail = f"It answered {', '.join(answered)}, /health and /metrics."
    if not generates:
        return detail
    room = served[0]["max_model_len"] - _SHORT["max_tokens"] - 1
    length = (server.startup.step or _LARGEST_STEP) + BATCH_TOKENS
    return f"{detail} {_send_twice(server, [100] * min(room, length))}"
