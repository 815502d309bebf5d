"""The numbers of a user's model against those of Transformers, alone and under load.

A small model has its own weights. Any other is cut down, and gets seeded ones.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from smokehouse.engines.vllm.probes.forward import small_server
from smokehouse.engines.vllm.probes.forward.arguments import prepare
from smokehouse.engines.vllm.probes.forward.numbers_trial import Trial, judging
from smokehouse.engines.vllm.probes.forward.serving import ANSWER_TOKENS, meet_expectation
from smokehouse.engines.vllm.probes.forward.small_server import SmallModel
from smokehouse.portable.model_files import CONFIG, are_small, weights_in
from smokehouse.probes.forward.model_folder import BUILT_IN, read_json, write_model_folder
from smokehouse.probes.judge import loading
from smokehouse.probes.judge.cutting import Config, cut_down
from smokehouse.probes.outcome import Account, CannotTell, doing, mark
from smokehouse.run.protocol import JUDGE_WHEELS, Known, Serving, UserModel


@contextlib.contextmanager
def _with_weights(source: Path | None, config: Config) -> Iterator[Path]:
    """A folder with the model's other files. Weights are too large to keep in the home folder."""
    described = write_model_folder(source, {CONFIG: json.dumps(config).encode()}).folder
    folder = Path(tempfile.gettempdir(), described.name)
    shutil.rmtree(folder, ignore_errors=True)  # A probe that was ended early leaves it.
    shutil.copytree(described, folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def _prepare_judge(source: Path | None, config: Config) -> None:
    with judging():
        loading.prepare(config, Path(f"{source}{JUDGE_WHEELS}"))


def _cut_down(known: Known, serving: Serving, source: Path | None, config: Config) -> Account:
    arguments = prepare(known, serving)
    if config.get("is_encoder_decoder"):
        raise CannotTell("a model with an encoder and a decoder is not cut down.")
    _prepare_judge(source, config)
    with judging():
        from smokehouse.probes.judge import comparing, model, quantizing, seeding

        doing("cutting the model down")
        config = model.with_sizes_written_out(small_server.as_overridden(config, arguments))
        quantizing.require_known(quantization := config.get("quantization_config") or {})
        is_coarse = small_server.has_eight_bits(arguments, config)
        config = cut_down(config, small_server.cards_of_a_layer(arguments), model.kinds_in)
    with _with_weights(source, config) as folder:
        with judging():
            is_coarse |= quantizing.has_eight_bit_inputs(quantization)
            judge = comparing.Judge(seeding.write_weights(config, folder), config, is_coarse)
        small = SmallModel(folder, config, is_cut_down=True)
        server = small.start(known, serving, arguments)
        account = Trial(known, serving, arguments, small, judge).compare(server)
        server.end()
    return account


def _with_own_weights(known: Known, serving: Serving, own: UserModel, config: Config) -> Account:
    mark("has_own_weights")
    source, arguments, met = Path(own.folder), prepare(known, serving), ""
    context = max(small_server.CONTEXT, len(own.prompt.encode()) + ANSWER_TOKENS)
    with _with_weights(source, config) as folder:
        for name, path in weights_in(source).items():
            (folder / name).symlink_to(path.absolute())
        small = SmallModel(folder, config, False, context)
        server = small.start(known, serving, arguments)
        if own.expected:
            mark("counts")
            met = f"With its weights it {meet_expectation(server, own)}. "
        try:
            _prepare_judge(source, config)
            with judging():
                from smokehouse.probes.judge import comparing, model

                if config.get("quantization_config"):
                    raise CannotTell("Transformers does not compute its quantization on a CPU.")
                config = small_server.as_overridden(config, arguments)
                is_coarse = small_server.has_eight_bits(arguments, config)
                judge = comparing.Judge(model.loaded(folder, config), config, is_coarse)
            account = Trial(known, serving, arguments, small, judge).compare(server)
        except CannotTell as reason:
            account = Account("It started with its weights.", why_unchecked=str(reason).rstrip("."))
        server.end()
    return replace(account, text=met + account.text)


def run(known: Known, serving: Serving) -> Account:
    own = serving.model
    if not own:
        return _cut_down(known, serving, None, BUILT_IN)
    source = Path(own.folder)
    config = read_json(source / CONFIG)
    if are_small(weights_in(source)) and (own.expected or not config.get("quantization_config")):
        return _with_own_weights(known, serving, own, config)
    return _cut_down(known, serving, source, config)
