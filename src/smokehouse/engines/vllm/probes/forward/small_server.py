"""The user's model with weights that a virtual card can compute with, and the server for it."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from smokehouse.engines.vllm.probes.forward.arguments import command_of
from smokehouse.engines.vllm.probes.forward.conversation import LIMITS_OF_MEDIA
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.portable.flags import Flags, flag_of
from smokehouse.probes.forward.model_folder import read_json
from smokehouse.probes.judge.cutting import Config, text_of
from smokehouse.probes.outcome import CannotTell
from smokehouse.run.protocol import Known, Serving

SEQUENCES = 4
CONTEXT = 256
# A server warms up with its largest batches, and with real numbers those take many minutes.
_OF_SIZES = (
    *("--max-model-len", "--max-num-seqs", "--max-num-batched-tokens", "--long-prefill-"),
    *("--num-gpu-blocks", "--kv-cache-memory", "--max-logprobs", "--logprobs-mode"),
    *("--cudagraph-capture-sizes", "--cuda-graph-sizes", "--max-cudagraph", *LIMITS_OF_MEDIA),
)
_OF_OTHER_WEIGHTS = ("--lora-modules", "--default-mm-loras", "--hf-overrides")
# They change the arithmetic in a way that the judge cannot follow.
_BEYOND_THE_JUDGE = (
    *("--rope-scaling", "--rope-theta", "--disable-sliding-window", "--hf-config-path"),
    *("--pooler-config", "--override-pooler-config", "--convert", "--hf-overrides."),
)


def _without(arguments: Flags, *beginnings: str) -> Flags:
    flags = map(flag_of, arguments.words)
    return arguments.without(*(flag for flag in flags if flag.startswith(beginnings)))


def _merged(config: Config, changes: Config) -> Config:
    inner = {
        key: _merged(config[key], changes[key])
        for key in changes
        if key.endswith("_config") and config.get(key)
    }
    return {**config, **changes, **inner}


def as_overridden(config: Config, arguments: Flags) -> Config:
    return _merged(config, json.loads(arguments.get("--hf-overrides") or "{}"))


def has_eight_bits(arguments: Flags, config: Config) -> bool:
    """Whether the arguments round to fp8. Raises if they ask for what the judge cannot follow."""
    for flag in map(flag_of, arguments.words):
        if flag.startswith(_BEYOND_THE_JUDGE):
            raise CannotTell(f"Transformers has nothing like {flag}.")
    types = {"--kv-cache-dtype": arguments.get("--kv-cache-dtype")}
    if not config.get("quantization_config"):
        types["--quantization"] = arguments.get("--quantization")
    for flag, name in types.items():
        if name not in (None, "auto", "float16", "bfloat16", "fp8", "fp8_e4m3"):
            raise CannotTell(f"Transformers has nothing like {flag} {name}.")
    return any(name and name.startswith("fp8") for name in types.values())


def cards_of_a_layer(arguments: Flags) -> int:
    """Or of a pipeline, since each of its cards needs a layer."""
    return max(int(arguments.get(flag_of(short)) or 1) for short in ("-tp", "-pp"))


class SmallModel(NamedTuple):
    folder: Path
    config: Config
    is_cut_down: bool
    wanted_context: int = CONTEXT

    @property
    def context(self) -> int:
        keys = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_length")
        limits = {**text_of(self.config), **read_json(self.folder / "sentence_bert_config.json")}
        return min([self.wanted_context, *filter(None, map(limits.get, keys))])

    def _sizes(self, page_size: int) -> dict[str, Any]:
        sizes: dict[str, Any] = {"max-model-len": self.context, "max-num-seqs": SEQUENCES}
        if self.config.get("is_encoder_decoder"):  # Its encoder takes a whole recording at once.
            return sizes | {"max-num-seqs": 1, "max-num-batched-tokens": 2048}
        # A server keeps a cache for each kind of layer, and at worst for each layer.
        kinds = text_of(self.config).get("layer_types") or [""]
        caches = math.ceil(len(kinds) / min(map(kinds.count, kinds)))
        # So few that a burst is preempted. One is the server's own, and a state needs a spare one.
        pages = caches * (math.ceil(self.context / page_size) + (caches > 1)) + 2
        if self.config.get("vision_config") or self.config.get("audio_config"):
            sizes["limit-mm-per-prompt"] = json.dumps(dict.fromkeys(("image", "video", "audio"), 0))
        return sizes | {"max-num-batched-tokens": self.context, "num-gpu-blocks-override": pages}

    def start(self, known: Known, serving: Serving, arguments: Flags, *more: str) -> Server:
        """With the user's arguments, but for those about sizes and about weights that it lacks."""
        arguments = _without(arguments, *_OF_SIZES)
        if self.is_cut_down:
            arguments = _without(arguments, *_OF_OTHER_WEIGHTS)
        if not any("ngram" in word for word in arguments.words):  # which alone has no weights
            arguments = _without(arguments, "--speculative", "--num-speculative", "-sc")
        ours = [f"--{name}={value}" for name, value in self._sizes(known.page_size).items()]
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Workers then import less.
        # Its path is a part of torch.compile's key, so it must be the same in every run.
        words = [self.folder.name, *arguments.words, *ours, "--return-tokens-as-token-ids", *more]
        server = Server([*command_of(serving), *words], known, serving.api_key, self.folder.parent)
        server.wait_until_ready()
        return server
