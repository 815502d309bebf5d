"""The requests that clients make of a server. An answer's form is judged, and not its sense."""

from __future__ import annotations

import base64
import io
import json
import re
import wave
from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from smokehouse.engines.vllm.probes.forward.burst import lengths_for, send_burst
from smokehouse.engines.vllm.probes.forward.parsers import try_parsers
from smokehouse.engines.vllm.probes.forward.server import NAME, Body, Form, Server
from smokehouse.portable.flags import Flags, flag_of
from smokehouse.probes.forward.model_folder import ModelFolder
from smokehouse.probes.outcome import Account, CannotTell, Mismatch
from smokehouse.run.protocol import Request

BATCH_TOKENS = 128  # what the server takes in one step
_LONG_PROMPT = "0123456789" * 20  # a token for each digit
_GREETING = [{"role": "user", "content": "Name a number."}]
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
_CHAT = "/v1/chat/completions"
LIMITS_OF_MEDIA = ("--limit-mm-per-prompt", "--language-model-only")
_GREY_PICTURE = b"P6 64 64 255 " + bytes([128]) * 3 * 64 * 64
_LARGEST_STEP = 8192  # of vLLM's defaults, which go by the card
_LONGEST_AFFORDABLE = 32_768  # tokens of a prompt
_MOST_SEQUENCES = 64  # that a burst overfills at the model's full size
_OWN_TOKENS = 16  # of an answer to one of the user's requests
_LIMITS_OF_TOKENS = ("max_tokens", "max_completion_tokens", "min_tokens")
_NOT_IN_A_STREAM = ("prompt_logprobs", "best_of", "use_beam_search")
SAMPLES_A_SECOND = 16_000
_SHORT = {"max_tokens": 4, "ignore_eos": True}


def _complete(server: Server, subject: str, prompt: object, **sampling: float) -> int:
    """Returns the number of the prompt's tokens."""
    request = {"prompt": prompt, **_SHORT, **sampling}
    usage = json.loads(server.answer(subject, "/v1/completions", request))["usage"]
    count = usage["completion_tokens"]
    server.require(count == 4, f"{subject} has {count} tokens.")
    return int(usage["prompt_tokens"])


def _stream_a_chat(server: Server, subject: str, messages: object) -> None:
    """At no temperature, since a parser of the model's replies may refuse random tokens."""
    request = {"messages": messages, "temperature": 0, **_SHORT}
    endings = [each["finish_reason"] for each in server.events(subject, _CHAT, request)]
    server.require("length" in endings, f"{subject} breaks off with {endings[-1]!r}.")


def _ask_for_an_integer(server: Server) -> str:
    request = {"messages": _GREETING, "max_tokens": 4, "temperature": 0, "response_format": _SCHEMA}
    try:
        answer = json.loads(server.answer("a JSON schema", _CHAT, request))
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
        server.require(tokens >= len(prompt), f"{subject} has only {tokens} tokens.")
    metrics = _read_metrics(server)
    hits = re.search(r"(?m)^vllm:(?:gpu_)?prefix_cache_hits\w*_total\S* ([1-9]\d*)", metrics)
    cached = hits[1] if hits else "none"
    return f"It took a prompt of {len(prompt):,} tokens twice, with {cached} from the prefix cache."


def converse(server: Server) -> str:
    """With the built-in model, whose answers are known."""
    _sample_and_chat(server)
    _keep_to_a_schema(server)
    metrics = _read_metrics(server)
    server.require(re.search(r"(?m)^vllm:", metrics), "/metrics has none of vLLM's own.")
    answered = "a sampled completion, a streamed chat, a JSON schema, /health and /metrics"
    return f"It answered {answered}. {_send_twice(server, _LONG_PROMPT)}"


def _show_a_picture(server: Server, arguments: Flags) -> bool:
    """False if the server's arguments allow none."""
    address = f"data:image/x-portable-pixmap;base64,{base64.b64encode(_GREY_PICTURE).decode()}"
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": address}}]
    parts.append({"type": "text", "text": "Name its colour."})
    try:
        _stream_a_chat(server, "a chat with a picture", [{"role": "user", "content": parts}])
    except Mismatch as failure:
        is_limited = any(flag_of(word).startswith(LIMITS_OF_MEDIA) for word in arguments.words)
        if not (is_limited and failure.account.http_status == 400):
            raise
        return False
    return True


def served_by(server: Server) -> list[dict[str, Any]]:
    """The model, and then its adapters."""
    return list(json.loads(server.answer("/v1/models", "/v1/models"))["data"])


def _generate(
    server: Server, model: ModelFolder, served: list[dict[str, Any]], arguments: Flags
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


def recording() -> bytes:
    """Three seconds of a rising tone, as a WAV file."""
    seconds = np.arange(3 * SAMPLES_A_SECOND) / SAMPLES_A_SECOND
    samples = 8000 * np.sin(2 * np.pi * (200 + 80 * seconds) * seconds) * np.sin(4 * seconds) ** 2
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, SAMPLES_A_SECOND, 0, "NONE", ""))
        sound.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


def _other_tasks(server: Server, model: ModelFolder) -> list[str]:
    requests: dict[str, tuple[str, Body]] = {}
    if "embed" in server.tasks:
        requests["an embedding"] = "/v1/embeddings", {"input": "Hello"}
    if "classify" in server.tasks:
        requests["a classification"] = "/classify", {"input": "Hello"}
    if "classify" in server.tasks and len(model.config.get("id2label", "01")) == 1:
        requests["a reranking"] = "/rerank", {"query": "Hello", "documents": ["Hello", "Goodbye"]}
    if {"token_embed", "token_classify"} & set(server.tasks) and not requests:
        task = next(task for task in server.tasks if task.startswith("token_"))
        requests["a pooling of each token"] = "/pooling", {"input": "Hello", "task": task}
    if "transcription" in server.tasks:
        fields = {"language": "en", "max_completion_tokens": "4"}
        requests["a transcription"] = "/v1/audio/transcriptions", Form(recording(), fields)
    for subject, (path, body) in requests.items():
        server.answer(subject, path, body)
    return list(requests)


def send_own(server: Server, own: Request, served: list[dict[str, Any]]) -> None:
    """A model without weights never stops by itself, so a long answer is only begun."""
    subject, body = f"the request on line {own.line}", json.loads(own.body)
    if body.get("model") not in [each["id"] for each in served]:  # as an adapter is
        body["model"] = NAME
    if own.path.endswith("/responses"):
        body["max_output_tokens"] = _OWN_TOKENS
    if not own.path.endswith("/completions"):
        server.answer(subject, own.path, body)
        return
    limits = {key: body[key] for key in _LIMITS_OF_TOKENS if type(body.get(key)) is int}
    if max(limits.values(), default=0) > _OWN_TOKENS:  # The server may refuse that many.
        streamed = {key: body[key] for key in body if key not in _NOT_IN_A_STREAM}
        first = server.answer(subject, own.path, {**streamed, "stream": True}, drops=True)
        server.require(not first.startswith(b'data: {"error"'), f"{subject} is refused: {first!r}")
    body |= {"max_tokens": _OWN_TOKENS} | {key: min(limits[key], _OWN_TOKENS) for key in limits}
    # Only a stream may end in the middle of a call that was demanded.
    if body.get("stream") or body.get("tool_choice") not in (None, "auto", "none"):
        server.events(subject, own.path, body)
    else:
        server.answer(subject, own.path, body)


def _long_prompts(server: Server, context: int) -> str:
    room = context - _SHORT["max_tokens"]
    length = min(room - 1, (server.startup.step or _LARGEST_STEP) + BATCH_TOKENS)
    text = _send_twice(server, [100] * length)
    if context > _LONGEST_AFFORDABLE:
        return f"{text} Its whole context of {context:,} was not filled, which would take too long."
    _complete(server, "a prompt that fills the context", [100] * room)
    return f"{text} It took one that fills its context of {context:,}."


def _burst(server: Server, context: int, arguments: Flags) -> list[str]:
    """Only where the arguments make the queue short. A sequel fills a short one in any case."""
    sequences = arguments.get("--max-num-seqs") or ""
    if not (sequences.isdecimal() and int(sequences) <= _MOST_SEQUENCES):
        return []
    lengths = lengths_for(int(sequences), context - _SHORT["max_tokens"])
    requests = [{"prompt": [101 + n % 100] * length, **_SHORT} for n, length in enumerate(lengths)]
    return [send_burst(server, requests)[1]]


def converse_with_any_model(
    server: Server, model: ModelFolder, arguments: Flags, own: Sequence[Request]
) -> str:
    served = served_by(server)
    generates = "generate" in server.tasks
    answered = _generate(server, model, served, arguments) if generates else []
    answered += _other_tasks(server, model)
    for request in own:
        send_own(server, request, served)
    if own:
        answered.append(f"your {len(own)} requests" if len(own) > 1 else "your request")
    if not answered:
        raise CannotTell(
            f"the server starts, but no request is known for its tasks {server.tasks}."
        )
    _read_metrics(server)
    sentences = [f"It answered {', '.join(answered)}, /health and /metrics."]
    if generates:
        context = served[0]["max_model_len"]
        sentences += try_parsers(server, arguments)
        sentences += [_long_prompts(server, context), *_burst(server, context, arguments)]
    return " ".join(sentences)
