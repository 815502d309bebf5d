"""What to change when a server fails: advice in words, and changes that a run can try."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from smokehouse.engines.vllm.probes.forward.startup import Startup
from smokehouse.engines.vllm.serve_arguments import TENSOR_PARALLEL, ServeArguments

_MOST_CARDS_ON_A_BOARD = 8
_SHORTEST_USEFUL_CONTEXT = 2048
# vLLM's words for an argument or a configuration that no stack and no card could take.
BAD_INPUT = re.compile(
    r"vllm[\w ]*: error: |User-specified max_model_len|StrictDataclass\w+Error"
    r"|must be divisible by tensor parallel size|Unknown quantization method: \S+\. Must"
    r"|World size \(\d+\) is larger than|\(huggingface_hub/dataclasses\.py"
    r"|ValueError: .*\(transformers/models/(?!auto)\w+/configuration_"
    r"|validation errors? for \w+Config .*\[type=(?!value_error|assertion_error)"
)


@dataclass(frozen=True)
class Setup:
    arguments: ServeArguments
    gpus: int = 1
    backend: str | None = None  # forced, by whichever means this vLLM has

    def setting(self, flag: str, value: object) -> "Setup":
        return replace(self, arguments=self.arguments.setting(flag, value))

    def command(self, model: str, spelling: str | None, has_flag: bool) -> str:
        """`spelling` is the backend's."""
        words = ["vllm", "serve", model, *self.arguments.words]
        if spelling and has_flag:
            words += ["--attention-backend", spelling]
        elif spelling:
            words.insert(0, f"VLLM_ATTENTION_BACKEND={spelling}")
        return shlex.join(words)


class Failure(NamedTuple):
    setup: Setup
    startup: Startup
    backend: str | None  # the one that ran


Changes = Callable[[Failure], Iterator[Setup]]


def _shorter_context(failure: Failure) -> Iterator[Setup]:
    tokens = failure.startup.sure_tokens(failure.setup.gpus) or 0
    if tokens >= _SHORTEST_USEFUL_CONTEXT:
        yield failure.setup.setting("--max-model-len", tokens // 1024 * 1024)


def _more_cards(failure: Failure) -> Iterator[Setup]:
    setup = failure.setup
    if 2 * setup.gpus <= _MOST_CARDS_ON_A_BOARD:
        doubled = setup.setting(TENSOR_PARALLEL, 2 * setup.arguments.size(TENSOR_PARALLEL))
        yield replace(doubled, gpus=doubled.arguments.cards)


def _float16(failure: Failure) -> Iterator[Setup]:
    if failure.startup.dtype != "float16":
        yield failure.setup.setting("--dtype", "float16")


def _float32(failure: Failure) -> Iterator[Setup]:
    yield failure.setup.setting("--dtype", "float32")


def _narrower_dtype(failure: Failure) -> Iterator[Setup]:
    if failure.startup.dtype == "float32":
        yield from _float16(failure)


def _plain_cache(failure: Failure) -> Iterator[Setup]:
    if failure.setup.arguments.get("--kv-cache-dtype") not in (None, "auto"):
        yield replace(failure.setup, arguments=failure.setup.arguments.without("--kv-cache-dtype"))
    elif failure.startup.dtype:  # The model's configuration asks for fp8.
        yield failure.setup.setting("--kv-cache-dtype", failure.startup.dtype)


def _another_backend(failure: Failure) -> Iterator[Setup]:
    """Triton's, which runs on any card and compiles in seconds, or else vLLM's own choice."""
    setup, arguments = failure.setup, failure.setup.arguments.without("--attention-backend")
    if setup.backend or arguments != setup.arguments:
        yield Setup(arguments, setup.gpus)
    elif failure.backend != "triton":
        yield Setup(arguments, setup.gpus, "triton")


class Remedy(NamedTuple):
    symptom: str  # a pattern
    advice: str
    changes: tuple[Changes, ...] = ()


_REMEDIES = (
    Remedy(
        r"KV cache is needed|can be stored in KV cache",
        "shorten the context with --max-model-len, raise --gpu-memory-utilization, or add cards.",
        (_shorter_context, _more_cards),
    ),
    Remedy(
        r"out of memory|No available memory for the cache|Free memory on device",
        "use more cards, a card with more memory, or a quantized model.",
        (_more_cards,),
    ),
    Remedy(r"trust.remote.code", "add --trust-remote-code, if you trust the model's own code."),
    Remedy(r"Bfloat16 is only supported", "serve it in float16.", (_float16,)),
    Remedy(r"does not support float16", "use float32, or a card that has bfloat16.", (_float32,)),
    Remedy(
        r"quantization method \S+ is not supported for the current GPU|Min(imum)? capability",
        "use a newer card, or the model in a quantization that this card has.",
    ),
    Remedy(
        r"fp8e4nv|(?i:fp8.{0,20}kv.?cache|kv.cache.dtype)",
        "this card lacks that fp8 type. Keep the cache in the model's dtype, or use sm89 or later.",
        (_plain_cache,),
    ),
    Remedy(
        r"shared memory",
        "use a narrower dtype, another attention backend, or a card with more shared memory.",
        (_narrower_dtype, _another_backend),
    ),
    Remedy(
        r"unsupported toolchain|driver version is insufficient",
        "use a newer driver, and name it with --driver; or choose another attention backend.",
        (_another_backend,),
    ),
    Remedy(
        r"(?i)backend .* is not valid|no valid attention backend|no operator found"
        r"|only supports? \w+ GPUs|flash.?attn|flash.?attention|flashinfer|xformers",
        "choose another attention backend, or install a build of this one that fits the card.",
        (_another_backend,),
    ),
    Remedy(r"no kernel image", "use a newer card, or wheels that were built for this one."),
    Remedy(
        r"architectures? .* not supported|does not recognize this architecture",
        "use a later vLLM, and the transformers that it asks for.",
    ),
)


def remedy_for(error: str) -> Remedy | None:
    return next((remedy for remedy in _REMEDIES if re.search(remedy.symptom, error)), None)
