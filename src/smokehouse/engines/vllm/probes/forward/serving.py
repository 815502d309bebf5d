"""A model is served over HTTP, and the server stops on SIGTERM."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from smokehouse.engines.vllm.probes.forward import conversation, weightless
from smokehouse.engines.vllm.probes.forward.model import ENGINE, ON_GPU
from smokehouse.engines.vllm.probes.forward.questions import token_in
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.installed_vllm import our_name
from smokehouse.portable.model_files import lacks_weights
from smokehouse.probes.forward import tiny_models
from smokehouse.probes.forward.model_folder import write_tokenizer
from smokehouse.probes.forward.tiny_models import Completion
from smokehouse.probes.outcome import Account, CannotTell, Mismatch
from smokehouse.run.protocol import Known, Serving, UserModel

ANSWER_TOKENS = 32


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
        settings |= {**ON_GPU, "max_num_batched_tokens": conversation.BATCH_TOKENS}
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
            top = [{token_in(t): p for t, p in step.items()} for step in answer["top_logprobs"]]
            completions.append(Completion(prompt, list(map(token_in, answer["tokens"])), top))
        if known.capability:
            answered.append(conversation.converse(server))
    subject = f"llama in {known.dtypes[0]}, served by the entrypoint,"
    judged = tiny_models.judge(subject, model, completions, known.dtypes[0], bool(known.capability))
    detail = " ".join([judged.text, *answered, "SIGTERM stopped it."])
    backend = server.startup.backend
    return replace(judged, text=detail, backend=backend and our_name(backend))


def _own_model(own: UserModel, serving: Serving, known: Known) -> Account:
    if known.capability and len(known.visible_cards) < own.gpus:
        have = len(known.visible_cards)
        raise CannotTell(f"needs {own.gpus} cards of {known.target}, and has {have}.")
    if lacks_weights(Path(own.folder)):
        if own.expected:
            raise CannotTell(f"{own.source} has no weights here, so its `expect` cannot be met.")
        return weightless.run(known, serving)
    return _with_weights(own, serving, known)


def meet_expectation(server: Server, own: UserModel) -> str:
    answer = server.complete(prompt=own.prompt, max_tokens=ANSWER_TOKENS, logprobs=1)
    text, scores = answer["text"], answer["logprobs"]["token_logprobs"]
    backend = server.startup.backend
    facts = Account(backend=backend and our_name(backend), rests_on_numbers=True)
    # vLLM reports an impossible token as -9999.
    if not scores or not all(s is not None and math.isfinite(s) and s > -9999 for s in scores):
        raise Mismatch(f"the completion {text!r} has no sound log-probabilities.", None, facts)
    if own.expected not in text:
        fix = "check the model and its `args` on this target, or correct `expect`."
        raise Mismatch(f"the completion {text!r} lacks {own.expected!r}.", fix, facts)
    return f"completes the prompt with {text!r}"


def _with_weights(own: UserModel, serving: Serving, known: Known) -> Account:
    folder = str(Path(own.folder).absolute())
    with _serving([folder, *serving.arguments, *serving.loading], serving, known) as server:
        met = meet_expectation(server, own)
        served = conversation.served_by(server) if serving.requests else []
        for request in serving.requests:
            conversation.send_own(server, request, served)
    backend = server.startup.backend
    text = f"it {met}, and SIGTERM stopped it."
    if serving.requests:
        text += " It answered each of your requests."
    if not own.expected:
        text += " With no `expect`, its sense is not judged."
    return Account(text, backend=backend and our_name(backend))


def run(known: Known, serving: Serving) -> Account:
    if serving.model:
        return _own_model(serving.model, serving, known)
    return _tiny_model(serving, known)
