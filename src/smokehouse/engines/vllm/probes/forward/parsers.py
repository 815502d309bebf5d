"""A tool call and a reasoning reply, as the model's chat template writes them, must be parsed.

A model without weights says nothing of the kind, so the words are put into its mouth. See
guests/smokehouse_script.py.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.portable.flags import Flags
from smokehouse.probes.outcome import Mismatch

_OF_TOOLS, _OF_REASONING = "--tool-call-parser", "--reasoning-parser"
_CHAT = "/v1/chat/completions"
_QUESTION = [{"role": "user", "content": "How warm is it in Paris?"}]
_ANSWER, _THOUGHT = "It is mild there", "The user asks about the weather"
_FUNCTION, _ARGUMENTS = "get_weather", {"city": "Paris"}
_CITY = {"city": {"type": "string", "description": "Its name."}}
_TOOL = {
    "name": _FUNCTION,
    "description": "Tells the weather in a city.",
    "parameters": {"type": "object", "properties": _CITY, "required": ["city"]},
}
_KEYS_OF_REASONING = ("reasoning", "reasoning_content")


class Reply(NamedTuple):
    content: str
    reasoning: str
    calls: list[tuple[str, Any]]  # each function, with its arguments
    is_cut_off: bool


def flags_for_parsers(arguments: Flags) -> list[str]:
    has_parser = arguments.get(_OF_TOOLS) or arguments.get(_OF_REASONING)
    return ["--middleware=smokehouse_script.Scripted"] if has_parser else []


def _optional(server: Server, path: str, request: dict[str, Any], key: str) -> Any:
    """A template may refuse a conversation that it was not written for."""
    status, body = server.exchange(path, request)
    return json.loads(body)[key] if status == 200 else None


def _turn(server: Server, request: dict[str, Any], message: dict[str, Any]) -> str | None:
    """What the template writes for the assistant's message, after the prompt that asks for one."""
    answered = {**request, "messages": [*_QUESTION, {"role": "assistant", **message}]}
    texts = []
    for conversation in (request, {**answered, "add_generation_prompt": False}):
        tokens = _optional(server, "/tokenize", conversation, "tokens")
        texts.append(tokens and _optional(server, "/detokenize", {"tokens": tokens}, "prompt"))
    prompt, whole = texts
    return whole[len(prompt) :] if prompt and whole and whole.startswith(prompt) else None


def _script(server: Server, request: dict[str, Any], turn: str) -> list[int]:
    """The tokens that a model would say for this turn. The last one stops it, and is not shown."""

    def tokens_of(text: str) -> list[int]:
        asked = {"prompt": text, "add_special_tokens": False}
        return list(json.loads(server.answer("/tokenize", "/tokenize", asked))["tokens"])

    ending = (_turn(server, request, {"content": _ANSWER}) or "").partition(_ANSWER)[2]
    if ending.strip() and not turn.endswith(ending):  # A call has an ending of its own.
        return tokens_of(turn.rstrip())
    return tokens_of(turn.removesuffix(ending)) + tokens_of(ending.strip() or ".")[:1]


def _joined(choices: list[dict[str, Any]]) -> Reply:
    """Of a whole answer's one choice, or of the pieces of a stream."""
    content = reasoning = ""
    calls: dict[int, dict[str, str]] = {}
    for choice in choices:
        part = choice.get("message") or choice["delta"]
        content += part.get("content") or ""
        reasoning += next(filter(None, map(part.get, _KEYS_OF_REASONING)), "")
        for number, call in enumerate(part.get("tool_calls") or ()):
            so_far = calls.setdefault(call.get("index", number), {"name": "", "arguments": ""})
            for key in so_far:
                so_far[key] += (call.get("function") or {}).get(key) or ""
    parsed = [(call["name"], _decoded(call["arguments"])) for call in calls.values()]
    is_cut_off = any(choice.get("finish_reason") == "length" for choice in choices)
    return Reply(content.strip(), reasoning.strip(), parsed, is_cut_off)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _replies(server: Server, subject: str, request: dict[str, Any], turn: str) -> dict[str, Reply]:
    """To the same request, whole and as a stream."""
    script = _script(server, request, turn)
    request = {**request, "max_tokens": len(script), "ignore_eos": True, "temperature": 0}
    spelled = f"say-{'.'.join(map(str, script))}-end"
    whole = json.loads(server.answer(subject, _CHAT, {**request, "request_id": spelled}))
    pieces = server.events(subject, _CHAT, {**request, "request_id": f"again-{spelled}"})
    return {"the reply": _joined(whole["choices"]), "the streamed reply": _joined(pieces)}


def _misread(flag: str, parser: str, turn: str, which: str, reply: Reply) -> Mismatch:
    found = (
        f"the calls {reply.calls}" if flag == _OF_TOOLS else f"the reasoning {reply.reasoning!r}"
    )
    text = (
        f"{flag} {parser} does not read this model's replies. Its chat template writes "
        f"{turn.strip()!r}, and {which} then has {found} and the content {reply.content!r}."
    )
    return Mismatch(text, f"give {flag} the parser that the model's makers name for it.")


def _try_reasoning(server: Server, parser: str) -> bool:
    request = {"messages": _QUESTION}
    message = {"content": _ANSWER, **dict.fromkeys(_KEYS_OF_REASONING, _THOUGHT)}
    if _THOUGHT not in (turn := _turn(server, request, message) or ""):
        return False
    for which, reply in _replies(server, "a reasoning reply", request, turn).items():
        if reply.is_cut_off:
            return False
        if (reply.reasoning, reply.content) != (_THOUGHT, _ANSWER):
            raise _misread(_OF_REASONING, parser, turn, which, reply)
    return True


def _try_tools(server: Server, parser: str) -> bool:
    request = {"messages": _QUESTION, "tools": [{"type": "function", "function": _TOOL}]}
    function = {"name": _FUNCTION, "arguments": json.dumps(_ARGUMENTS)}
    call = {"id": "call12345", "type": "function", "function": function}
    turn = _turn(server, request, {"content": "", "tool_calls": [call]}) or ""
    if not (_FUNCTION in turn and _ARGUMENTS["city"] in turn):
        return False
    for which, reply in _replies(server, "a tool call", request, turn).items():
        # A model that reasons does so first, though its template may leave that out.
        if reply.is_cut_off or _FUNCTION in reply.reasoning:
            return False
        if reply.calls != [(_FUNCTION, _ARGUMENTS)]:
            raise _misread(_OF_TOOLS, parser, turn, which, reply)
    return True


def try_parsers(server: Server, arguments: Flags) -> list[str]:
    """A sentence for each that the arguments name."""
    sentences = []
    may_choose_tools = arguments.get("--enable-auto-tool-choice") is not None
    for flag, subject, attempt in (
        (_OF_REASONING, "a reasoning reply", _try_reasoning),
        (_OF_TOOLS, "a tool call", _try_tools),
    ):
        if not (parser := arguments.get(flag)):
            continue
        if flag == _OF_TOOLS and not may_choose_tools:
            sentences.append(f"{flag} was not tried, since --enable-auto-tool-choice is not given.")
        elif attempt(server, parser):
            sentences.append(f"{flag} {parser} read {subject} rightly, whole and streamed.")
        else:
            sentences.append(f"{flag} was not tried: the chat template does not show {subject}.")
    return sentences
