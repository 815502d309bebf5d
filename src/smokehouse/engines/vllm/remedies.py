"""The changes that `check` can try when a server fails."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from smokehouse.engines.vllm.memory import sure_tokens
from smokehouse.engines.vllm.serve_arguments import TENSOR_PARALLEL, ServeArguments
from smokehouse.run.protocol import Startup

_MOST_CARDS_ON_A_BOARD = 8
_SHORTEST_USEFUL_CONTEXT = 2048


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
        return str(ServeArguments(tuple(words)))


class Failure(NamedTuple):
    setup: Setup
    startup: Startup
    backend: str | None  # the one that ran


def _shorter_context(failure: Failure) -> Iterator[Setup]:
    tokens = sure_tokens(failure.startup, failure.setup.gpus) or 0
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


# By their names in symptoms.toml.
CHANGES: dict[str, Callable[[Failure], Iterator[Setup]]] = {
    "shorter-context": _shorter_context,
    "more-cards": _more_cards,
    "float16": _float16,
    "float32": _float32,
    "narrower-dtype": _narrower_dtype,
    "plain-cache": _plain_cache,
    "another-backend": _another_backend,
}
