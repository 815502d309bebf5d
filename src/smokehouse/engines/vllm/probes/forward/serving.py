"""The image's own entrypoint serves a model over HTTP, and stops on SIGTERM."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from smokehouse.engines.vllm.probes.forward import weightless
from smokehouse.engines.vllm.probes.forward.conversation import BATCH_TOKENS, converse
from smokehouse.engines.vllm.probes.forward.model import ENGINE, ON_GPU
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.installed_vllm import our_name
from smokehouse.portable.model_files import lacks_weights
from smokehouse.probes.forward import tiny_models
from smokehouse.probes.forward.tiny_models import Completion
from smokehouse.probes.forward.tokenizer import write_tokenizer
from smokehouse.probes.outcome import Account, CannotTell, Mismatch
from smokehouse.run.protocol import Known, Serving, UserModel


@contextlib.contextmanager
def _serving(arguments: list[str], serving: Serving, known: Known) -> Iterator[Server]:
    is_confined = os.statvfs(sys.prefix).f_flag & os.ST_RDONLY and os.getuid() == serving.uid
    if not (is_confined or known.on_host):
        raise CannotTell(f"needs a container with a read-only root, run as UID {serving.uid}.")
    server = Server([*serving.entrypoint, *arguments], known, serving.api_key)
    server.wait_until_ready()
    yield server
    server.stop()


def serve_arguments(folder: Path, known: Known) -> list[str]:
    """Nothing turns off compilation or CUDA graphs, which a real server has on."""
    settings = {"dtype": known.dtypes[0], **ENGINE}
    if known.capability:
        del settings["skip_tokenizer_init"]
        settings |= {**ON_GPU, "max_num_batched_tokens": BATCH_TOKENS}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags = [flag.removesuffix("=True") for flag in flags]
    return [str(folder), *flags, "--return-tokens-as-token-ids"]


def _tiny_model(serving: Serving, known: Known) -> Account:
    model = tiny_models.make_model("llama")
    folder = Path(tempfile.gettempdir(), "served-llama")  # It is a part of torch.compile's key.
    model.write(folder)
    write_tokenizer(folder, model.config["vocab_size"])
    completions, answered = [], []
    with _serving(serve_arguments(folder, known), serving, known) as server:
        for prompt in tiny_models.prompts():
            answer = server.complete(
                prompt=prompt,
                max_tokens=tiny_models.NEW_TOKENS,
                logprobs=tiny_models.TOP,
                ignore_eos=True,
            )["logprobs"]
            top = [{_id(t): p for t, p in step.items()} for step in answer["top_logprobs"]]
            completions.append(Completion(prompt, list(map(_id, answer["tokens"])), top))
        if known.capability:
            answered.append(converse(server))
    subject = f"llama in {known.dtypes[0]}, served by the entrypoint,"
    verdict = tiny_models.verdict_on(subject, model, completions, known.dtypes[0], known)
    detail = " ".join([verdict, *answered, "SIGTERM stopped it."])
    backend = server.startup.backend
    return Account(detail, backend=backend and our_name(backend))


def _id(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _own_model(own: UserModel, serving: Serving, known: Known) -> str | Account:
    if known.capability and len(known.visible_cards) < own.gpus:
        have = len(known.visible_cards)
        raise CannotTell(f"needs {own.gpus} cards of {known.target}, and has {have}.")
    if lacks_weights(Path(own.folder)):
        if own.expected:
            raise CannotTell(f"{own.source} has no weights here, so its `expect` cannot be met.")
        return weightless.run(known, serving)
    with _serving([own.folder, *serving.arguments, *serving.loading], serving, known) as server:
        answer = server.complete(prompt=own.prompt, max_tokens=32, logprobs=1)
    text, scores = answer["text"], answer["logprobs"]["token_logprobs"]
    # vLLM reports an impossible token as -9999.
    if not scores or not all(s is not None and math.isfinite(s) and s > -9999 for s in scores):
        raise Mismatch(f"the completion {text!r} has no sound log-probabilities.")
    if own.expected not in text:
        fix = "check the model and its `args` on this target, or correct `expect`."
        raise Mismatch(f"the completion {text!r} lacks {own.expected!r}.", fix)
    unjudged = "" if own.expected else " With no `expect`, its sense is not judged."
    return f"it completes the prompt with {text!r}, and SIGTERM stopped it.{unjudged}"


def run(known: Known, serving: Serving) -> str | Account:
    if serving.model:
        return _own_model(serving.model, serving, known)
    return _tiny_model(serving, known)
