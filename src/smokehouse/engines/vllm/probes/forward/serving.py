"""The image's own entrypoint serves a model over HTTP, and stops on SIGTERM."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from smokehouse.engines.vllm.probes.forward import weightless
from smokehouse.engines.vllm.probes.forward.conversation import BATCH_TOKENS, converse
from smokehouse.engines.vllm.probes.forward.model import ENGINE, ON_GPU
from smokehouse.engines.vllm.probes.forward.server import READ_THE_LOG, Server
from smokehouse.engines.vllm.probes.installed_vllm import our_name
from smokehouse.probes.forward import tiny_models
from smokehouse.probes.forward.tiny_models import Completion
from smokehouse.probes.forward.tokenizer import write_tokenizer
from smokehouse.probes.model_files import lacks_weights
from smokehouse.probes.outcome import Failed, NotRun, Seen


@contextlib.contextmanager
def _serving(arguments: list[str], expect: dict[str, Any]) -> Iterator[Server]:
    is_confined = os.statvfs(sys.prefix).f_flag & os.ST_RDONLY and os.getuid() == expect["uid"]
    if not (is_confined or expect["on_host"]):
        raise NotRun(f"needs a container with a read-only root, run as UID {expect['uid']}.")
    server = Server([*expect["entrypoint"], *arguments], bool(expect["capability"]))
    server.wait_until_ready()
    yield server
    server.stop()


def serve_arguments(folder: Path, expect: dict[str, Any]) -> list[str]:
    """Nothing turns off compilation or CUDA graphs, which a real server has on."""
    settings = {"dtype": expect["dtype"], **ENGINE}
    if expect["capability"]:
        del settings["skip_tokenizer_init"]
        settings |= {**ON_GPU, "max_num_batched_tokens": BATCH_TOKENS}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags = [flag.removesuffix("=True") for flag in flags]
    return [str(folder), *flags, "--return-tokens-as-token-ids"]


def _tiny_model(expect: dict[str, Any]) -> Seen:
    model = tiny_models.make_model("llama")
    folder = Path(tempfile.gettempdir(), "served-llama")  # It is a part of torch.compile's key.
    model.write(folder)
    write_tokenizer(folder, model.config["vocab_size"])
    completions, answered = [], []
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
        if expect["capability"]:
            answered.append(converse(server))
    subject = f"llama in {expect['dtype']}, served by the entrypoint,"
    verdict = tiny_models.verdict_on(subject, model, completions, expect)
    stopped = [] if server.is_abandoned else ["SIGTERM stopped it."]
    detail = " ".join([verdict, *answered, *stopped])
    backend = server.startup.backend
    return Seen(detail, backend=backend and our_name(backend))


def _id(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _own_model(own: dict[str, Any], expect: dict[str, Any]) -> str | Seen:
    if expect["capability"] and len(expect["cards"]) < own["gpus"]:
        raise NotRun(
            f"needs {own['gpus']} cards of {expect['target']}, and has {len(expect['cards'])}."
        )
    if lacks_weights(Path(own["folder"])):
        if own["expect"]:
            raise NotRun(f"{own['path']} has no weights here, so its `expect` cannot be met.")
        return weightless.run(expect)
    with _serving([own["folder"], *own["args"]], expect) as server:
        answer = server.complete(prompt=own["prompt"], max_tokens=32, logprobs=1)
    text, scores = answer["text"], answer["logprobs"]["token_logprobs"]
    # vLLM reports an impossible token as -9999.
    if not scores or not all(s is not None and math.isfinite(s) and s > -9999 for s in scores):
        raise Failed(f"the completion {text!r} has no sound log-probabilities.", READ_THE_LOG)
    if own["expect"] not in text:
        fix = "check the model and its `args` on this target, or correct `expect`."
        raise Failed(f"the completion {text!r} lacks {own['expect']!r}.", fix)
    unjudged = "" if own["expect"] else " With no `expect`, its sense is not judged."
    return f"it completes the prompt with {text!r}, and SIGTERM stopped it.{unjudged}"


def run(expect: dict[str, Any]) -> str | Seen:
    return _own_model(expect["model"], expect) if "model" in expect else _tiny_model(expect)
