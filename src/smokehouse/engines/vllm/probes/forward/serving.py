"""A model is served over HTTP, and the server stops on SIGTERM."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from smokehouse.engines.vllm.probes.forward import conversation
from smokehouse.engines.vllm.probes.forward.model import ENGINE, ON_GPU
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.installed_vllm import layout, our_name, sources_of, spelling_of
from smokehouse.portable.model_files import CONFIG, lacks_weights, small_weights_in
from smokehouse.probes.forward import tiny_models
from smokehouse.probes.forward.model_folder import write_model_folder, write_tokenizer
from smokehouse.probes.forward.tiny_models import Completion
from smokehouse.probes.installed import require
from smokehouse.probes.outcome import Account, CannotTell, Mismatch
from smokehouse.run.protocol import SHIPPED_FILES, Known, Serving, UserModel
from smokehouse.virtual_gpu.log import WEIGHTLESS

_UNREAD = "Its weights were not read."
_SHORT_CONTEXT, _ANSWER_TOKENS = 256, 32


def _command(serving: Serving) -> list[str]:
    if serving.entrypoint:
        return list(serving.entrypoint)
    folders = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    if not (program := shutil.which("vllm", path=folders)):
        raise CannotTell("the stack has no `vllm` command, which came with vLLM 0.5.3.")
    return [program, "serve"]


def _force_backend(backend: str | None) -> list[str]:
    """Later releases dropped the variable for a flag."""
    if not backend:
        return []
    if any(b'"--attention-backend"' in p.read_bytes() for p in sources_of("arguments").values()):
        return [f"--attention-backend={spelling_of(backend)}"]
    os.environ[layout()["variables"]["backend"]] = spelling_of(backend)
    return []


def _import_loader(load_format: str) -> None:
    """No weights are loaded here, but production would need the package that loads them."""
    module = layout()["load-formats"].get(load_format.lower())
    if module is None:
        raise CannotTell(f"it is not known what --load-format {load_format} needs.")
    try:
        if module:
            require(module)
    except Mismatch as failure:
        raise Mismatch(f"--load-format {load_format} needs {module}.") from failure


def _set_variables(known: Known) -> None:
    os.environ.update(layout()["variables"]["patient"])
    if known.on_virtual_card and known.card and known.card.count > 1:
        os.environ.update(layout()["variables"]["without-multicast"])


def without_weights(known: Known, serving: Serving) -> Account:
    """The user's model, served with the user's arguments and with no weights."""
    model = write_model_folder(Path(serving.model.folder) if serving.model else None)
    _import_loader(serving.load_format or "auto")
    _set_variables(known)
    os.environ[WEIGHTLESS] = "1"
    given = [word.replace(SHIPPED_FILES, str(Path.cwd())) for word in serving.arguments]
    arguments = [*given, *_force_backend(serving.backend), "--load-format=dummy"]
    server = Server([*_command(serving), str(model.folder), *arguments], known, serving.api_key)
    try:
        server.wait_until_ready()
        answered = conversation.converse_with_any_model(server, model, arguments)
        server.stop()
    except Mismatch as failure:
        failure.account = replace(
            failure.account, lacks_processor=model.lacks_processor, is_weightless=True
        )
        raise
    startup = server.startup
    text = " ".join([answered, _UNREAD, *model.remarks])
    return Account(
        text,
        backend=startup.backend and our_name(startup.backend),
        startup=startup,
        is_weightless=True,
    )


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
            top = [{_id(t): p for t, p in step.items()} for step in answer["top_logprobs"]]
            completions.append(Completion(prompt, list(map(_id, answer["tokens"])), top))
        if known.capability:
            answered.append(conversation.converse(server))
    subject = f"llama in {known.dtypes[0]}, served by the entrypoint,"
    judged = tiny_models.judge(subject, model, completions, known.dtypes[0], bool(known.capability))
    detail = " ".join([judged.text, *answered, "SIGTERM stopped it."])
    backend = server.startup.backend
    return replace(judged, text=detail, backend=backend and our_name(backend))


def _id(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _own_model(own: UserModel, serving: Serving, known: Known) -> Account:
    if known.capability and len(known.visible_cards) < own.gpus:
        have = len(known.visible_cards)
        raise CannotTell(f"needs {own.gpus} cards of {known.target}, and has {have}.")
    if lacks_weights(Path(own.folder)):
        if own.expected:
            raise CannotTell(f"{own.source} has no weights here, so its `expect` cannot be met.")
        return without_weights(known, serving)
    return _with_weights(own, serving, known)


def _with_weights(own: UserModel, serving: Serving, known: Known) -> Account:
    folder = str(Path(own.folder).absolute())
    with _serving([folder, *serving.arguments, *serving.loading], serving, known) as server:
        answer = server.complete(prompt=own.prompt, max_tokens=_ANSWER_TOKENS, logprobs=1)
    text, scores = answer["text"], answer["logprobs"]["token_logprobs"]
    backend = server.startup.backend
    facts = Account(backend=backend and our_name(backend), rests_on_numbers=True)
    # vLLM reports an impossible token as -9999.
    if not scores or not all(s is not None and math.isfinite(s) and s > -9999 for s in scores):
        raise Mismatch(f"the completion {text!r} has no sound log-probabilities.", None, facts)
    if own.expected not in text:
        fix = "check the model and its `args` on this target, or correct `expect`."
        raise Mismatch(f"the completion {text!r} lacks {own.expected!r}.", fix, facts)
    unjudged = "" if own.expected else " With no `expect`, its sense is not judged."
    return replace(
        facts, text=f"it completes the prompt with {text!r}, and SIGTERM stopped it.{unjudged}"
    )


def _small_batches(own: UserModel) -> list[str]:
    """A server warms up with its largest ones, and with real numbers those take many minutes."""
    config = json.loads(Path(own.folder, CONFIG).read_bytes())
    needed = max(_SHORT_CONTEXT, len(own.prompt.encode()) + 2 * _ANSWER_TOKENS)
    tokens = min(needed, config.get("max_position_embeddings") or needed)
    is_plain_text = "vision_config" not in config and not config.get("is_encoder_decoder")
    lengths = [f"--max-model-len={tokens}", f"--max-num-batched-tokens={tokens}"]
    return ["--max-num-seqs=4", *lengths * is_plain_text]


def on_virtual_cards(known: Known, serving: Serving) -> Account:
    """A stack's own model. Its weights are worth their time only if it has an `expect`."""
    own = serving.model
    if not (own and own.expected):
        return without_weights(known, serving)
    if not small_weights_in(Path(own.folder)):
        served = without_weights(known, serving)
        unjudged = "Its `expect` was not judged, which takes weights of at most 1 GiB."
        return replace(served, text=f"{served.text} {unjudged}")
    _set_variables(known)
    met = _with_weights(
        own, replace(serving, arguments=(*serving.arguments, *_small_batches(own))), known
    )
    served = without_weights(known, serving)
    text = f"with its weights {met.text} Then it was served without them. {served.text}"
    return replace(met, text=text.replace(f" {_UNREAD}", ""), startup=served.startup)


def run(known: Known, serving: Serving) -> Account:
    if serving.model:
        return _own_model(serving.model, serving, known)
    return _tiny_model(serving, known)
