"""The requests that clients make of a server. An answer's form is judged, and not its sense."""

from __future__ import annotations

import json
import re

from smokehouse.engines.vllm.probes.forward.server import READ_THE_LOG, Server
from smokehouse.probes.outcome import Failed

BATCH_TOKENS = 128  # what the server takes in one step
_LONG_PROMPT = "0123456789" * 20  # a token for each digit
_GREETING = [{"role": "user", "content": "Name a number."}]
_SHORT = {"max_tokens": 4, "ignore_eos": True}


def _require(is_right: object, fault: str) -> None:
    if not is_right:
        raise Failed(fault, READ_THE_LOG)


def _complete(server: Server, subject: str, prompt: str, **sampling: float) -> int:
    """Returns the number of the prompt's tokens."""
    request = {"prompt": prompt, **_SHORT, **sampling}
    usage = json.loads(server.answer(subject, "/v1/completions", request))["usage"]
    _require(usage["completion_tokens"] == 4, f"{subject} has {usage['completion_tokens']} tokens.")
    return int(usage["prompt_tokens"])


def _stream_a_chat(server: Server) -> None:
    request = {"messages": _GREETING, "stream": True, **_SHORT}
    text = server.answer("a streamed chat", "/v1/chat/completions", request).decode()
    events = re.findall(r"(?m)^data: (.*)", text)
    _require(events[-1:] == ["[DONE]"], f"a streamed chat ends with {text[-300:]!r}.")
    # A stream has the status 200 before it can fail.
    chunks = [json.loads(event) for event in events[:-1]]
    endings = [choice["finish_reason"] for chunk in chunks for choice in chunk.get("choices", ())]
    _require("length" in endings, f"a streamed chat breaks off: {text[-500:]}")


def _keep_to_a_schema(server: Server) -> None:
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    request = {"messages": _GREETING, "max_tokens": 4, "response_format": schema}
    answer = json.loads(server.answer("a JSON schema", "/v1/chat/completions", request))
    text = answer["choices"][0]["message"]["content"] or ""
    _require(re.fullmatch(r"\s*-?\d+\s*", text), f"asked for a JSON integer, it says {text!r}.")


def converse(server: Server) -> str:
    _complete(server, "a sampled completion", "Hello", temperature=0.8, top_p=0.9, top_k=20)
    _stream_a_chat(server)
    _keep_to_a_schema(server)
    tokens = _complete(server, "a long prompt", _LONG_PROMPT)
    _require(tokens > BATCH_TOKENS, f"a prompt of {len(_LONG_PROMPT)} digits has {tokens} tokens.")
    _complete(server, "the long prompt again", _LONG_PROMPT)
    server.answer("/health", "/health")
    metrics = server.answer("/metrics", "/metrics").decode()
    _require(re.search(r"(?m)^vllm:", metrics), "/metrics has none of vLLM's own.")
    hits = re.search(r"(?m)^vllm:(?:gpu_)?prefix_cache_hits\w*_total\S* ([1-9]\d*)", metrics)
    return (
        "It answered a sampled completion, a streamed chat, a JSON schema, a chunked prompt twice "
        f"({hits[1] if hits else 'no'} tokens came from the prefix cache), /health and /metrics."
    )
