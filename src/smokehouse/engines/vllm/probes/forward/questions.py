"""Requests whose answers are numbers, each with the way to get the same from Transformers."""

from __future__ import annotations

import importlib
import io
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np

from smokehouse.engines.vllm.probes.forward.conversation import SAMPLES_A_SECOND, recording
from smokehouse.engines.vllm.probes.forward.server import Form, Server
from smokehouse.probes.forward.model_folder import read_json
from smokehouse.probes.judge.agreement import Answer
from smokehouse.probes.outcome import CannotTell

NEW_TOKENS = 20
_TOP = 5
_PLAIN_TOKENS = range(10, 500)  # which every vocabulary has
_TEXTS = ("Rain.", "The night train to Vienna leaves at nine, and it has a dining car. " * 5)
# Sampled, so that it does not repeat one token, and from the model's own distribution.
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "ignore_eos": True}


def _tensor(values: Any) -> Any:
    return importlib.import_module("torch").tensor([values])


def completion_request(length: int, seed: int) -> dict[str, Any]:
    """Long prompts begin alike, so that some of each comes from the prefix cache."""
    prompt = np.random.RandomState(seed).choice(_PLAIN_TOKENS, length)
    prompt[: length // 3] = np.random.RandomState(0).choice(_PLAIN_TOKENS, length // 3)
    sizes = {"max_tokens": NEW_TOKENS, "logprobs": _TOP, "seed": seed}
    return {"prompt": prompt.tolist(), **sizes, **_SAMPLING}


def token_in(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def completion_answer(request: dict[str, Any], *pieces: dict[str, Any]) -> Answer:
    """Of an answer's one choice, or a stream's. The judge is fed the tokens that were chosen."""
    prompt, tokens, numbers = request["prompt"], [], []
    for reported in filter(None, (piece["logprobs"] for piece in pieces)):
        steps = zip(reported["tokens"], reported["token_logprobs"], reported["top_logprobs"])
        for token, own, top in steps:
            # JSON has null for a NaN. Where the server names too few tokens, NaNs fill the row.
            row = [(token, own), *top.items(), *[(token, None)] * _TOP][: 1 + _TOP]
            tokens.append([token_in(name) for name, _ in row])
            numbers.append([number for _, number in row])
    chosen = [row[0] for row in tokens]

    def expected_of(model: Any) -> Any:
        logits = model(input_ids=_tensor(prompt + chosen), use_cache=False).logits[0]
        return logits[len(prompt) - 1 : -1].log_softmax(1).gather(1, _tensor(tokens)[0]).numpy()

    return Answer(np.array(numbers, np.float64), expected_of)


def streamed_answer(server: Server, request: dict[str, Any]) -> Answer:
    """A stream can carry a NaN, where a whole answer is refused."""
    return completion_answer(request, *server.events("a completion", "/v1/completions", request))


def _completions(server: Server, longest: int) -> list[Answer]:
    lengths = (5, min(70, longest), min(200, longest))
    requests = [completion_request(length, seed) for seed, length in enumerate(lengths, 1)]
    return [streamed_answer(server, request) for request in requests]


def _pooling_of(folder: Path) -> str:
    """As sentence-transformers reads it. Without its files, a model has no pooling of its own."""
    listing = folder / "modules.json"
    modules = json.loads(listing.read_bytes()) if listing.exists() else []
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" not in paths or paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise CannotTell("its modules.json does not describe a plain pooling.")
    settings = read_json(folder / paths["Pooling"] / "config.json")
    modes = [key for key, value in settings.items() if value is True and "mode" in key]
    modes = modes or [str(settings.get("pooling_mode"))]
    known = [
        name for name in ("cls", "last", "mean") if name in modes[0] and "sqrt" not in modes[0]
    ]
    if len(modes) > 1 or not known:
        raise CannotTell(f"its pooling, {' and '.join(modes)}, is not known.")
    return known[0]


def _tokens_of(server: Server, text: str) -> list[int]:
    return list(json.loads(server.answer("/tokenize", "/tokenize", {"prompt": text}))["tokens"])


def _direction(vector: Any) -> Any:
    """Its elements are of the order of 1."""
    return np.asarray([vector]) / np.sqrt(np.mean(np.square(vector)))


def _embedding(server: Server, text: str, pooling: str) -> Answer:
    tokens = _tokens_of(server, text)
    (got,) = json.loads(server.answer("an embedding", "/v1/embeddings", {"input": text}))["data"]

    def expected_of(model: Any) -> Any:
        states = model.base_model(input_ids=_tensor(tokens)).last_hidden_state[0].numpy()
        return _direction({"cls": states[0], "last": states[-1], "mean": states.mean(0)}[pooling])

    return Answer(_direction(got["embedding"]), expected_of)


def _classification(server: Server, text: str) -> Answer:
    """Its logits, since releases differ in what they make of them."""
    tokens, request = _tokens_of(server, text), {"input": text, "use_activation": False}
    request["activation"] = False  # as earlier releases call it
    (got,) = json.loads(server.answer("a classification", "/classify", request))["data"]
    return Answer([got["probs"]], lambda model: model(input_ids=_tensor(tokens)).logits.numpy())


def _transcription(server: Server, folder: Path) -> Answer:
    """Whisper's. A server tells its tokens, and the mean of their log-probabilities."""
    fields = {"language": "en", "response_format": "verbose_json", "temperature": "0"}
    form = Form(recording(), {**fields, "max_completion_tokens": str(NEW_TOKENS)})
    status, body = server.exchange("/v1/audio/transcriptions", form)
    segments = json.loads(body).get("segments") if status == 200 else None
    if not (segments and segments[0].get("avg_logprob")):
        raise CannotTell("the server gives no log-probabilities for a transcription.")
    first, reported = segments[0], segments[0]["avg_logprob"]
    processor = importlib.import_module("transformers").AutoProcessor.from_pretrained(folder)
    with wave.open(io.BytesIO(form.sound)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 2**15
    features = processor(samples, sampling_rate=SAMPLES_A_SECOND, return_tensors="pt")
    number_of = processor.tokenizer.convert_tokens_to_ids
    prompt = number_of(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|0.00|>"])
    chosen = [*first["tokens"], number_of(f"<|{first['end']:.2f}|>")]

    def expected_of(model: Any) -> Any:
        logits = model(
            **features, decoder_input_ids=_tensor(prompt + chosen), use_cache=False
        ).logits
        rows = logits[0, len(prompt) - 1 : -1].log_softmax(1)
        own = rows.gather(1, _tensor(chosen).T)[:, 0]
        shortfalls = (rows.amax(1) - own) / 2  # Two errors can swap two tokens.
        # Whisper's own mean counts one token more than it sums, and a server may do either.
        means = [float(own.sum()) / count for count in (len(own), len(own) + 1)]
        return np.array([[min(means, key=lambda mean: abs(mean - reported)), *shortfalls]])

    return Answer([[reported, *[0] * len(chosen)]], expected_of)


def ask(server: Server, folder: Path, context: int) -> tuple[str, list[Answer]]:
    """Gives what the numbers are, and the answers with the longest last."""
    if "generate" in server.tasks:
        return "log-probabilities", _completions(server, context - NEW_TOKENS)
    if "embed" in server.tasks:
        pooling = _pooling_of(folder)
        return "embeddings", [_embedding(server, text, pooling) for text in _TEXTS]
    if "classify" in server.tasks:
        return "scores", [_classification(server, text) for text in _TEXTS]
    if (
        "transcription" in server.tasks
        and read_json(folder / "config.json")["model_type"] == "whisper"
    ):
        return "tokens and their mean log-probability", [_transcription(server, folder)]
    raise CannotTell(f"no judge is known for its tasks {server.tasks}.")
