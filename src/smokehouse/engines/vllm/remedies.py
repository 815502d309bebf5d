"""What a run says of a real card's memory, and the changes that `check` tries after a failure."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from smokehouse.engines.vllm.serve_arguments import TENSOR_PARALLEL, ServeArguments
from smokehouse.run.protocol import Startup

GIB = 2**30
# What a real card spends, within vLLM's share, on things that the virtual one does not have:
# libraries' workspaces and the kernels' code, and NCCL's buffers. docs/figures.md has the basis.
_UNSEEN, _UNSEEN_WITH_NCCL = GIB // 2, 2 * GIB
# What it spends outside that share: the driver's context, and the CUDA graphs themselves. A cache
# that grows after the warm-up takes the whole card, and so loses this too.
OUTSIDE_THE_SHARE = GIB
_MOST_CARDS_ON_A_BOARD = 8
_SHORTEST_USEFUL_CONTEXT = 2048
_MODEST_SEQUENCES = 128  # vLLM takes 256 or 1,024, by the card.


def margin(startup: Startup, cards: int) -> int:
    """How many bytes less a real card may leave for the cache."""
    return (_UNSEEN if cards == 1 else _UNSEEN_WITH_NCCL) + OUTSIDE_THE_SHARE * startup.takes_all


def sure_tokens(startup: Startup, cards: int) -> int | None:
    """The longest context, with the margin taken off."""
    lost = margin(startup, cards)
    if not startup.cache or startup.cache <= lost:
        return None if startup.cache is None else 0
    return startup.tokens and int(startup.tokens * (1 - lost / startup.cache))


def narrow_fit(startup: Startup, cards: int) -> str | None:
    surely = sure_tokens(startup, cards)
    if surely is None or surely >= (startup.context or 0):
        return None
    return (
        f"a context of {startup.context:,} fits only if a real card spends less than "
        f"{margin(startup, cards) / GIB:g} GiB on what the virtual one cannot see. "
        f"{surely:,} fits with that allowed."
    )


@dataclass(frozen=True)
class Setup:
    arguments: ServeArguments
    gpus: int = 1
    backend: str | None = None  # forced, by whichever means this vLLM has

    def setting(self, flag: str, value: object) -> "Setup":
        return replace(self, arguments=self.arguments.setting(flag, value))

    def command(
        self, model: str, spelling: str | None, has_flag: bool, variables: Mapping[str, str]
    ) -> str:
        """`spelling` is the backend's."""
        words = ["vllm", "serve", model, *self.arguments.words]
        if spelling and has_flag:
            words += ["--attention-backend", spelling]
        elif spelling:
            words.insert(0, f"VLLM_ATTENTION_BACKEND={spelling}")
        settings = (f"{name}={ServeArguments((value,))} " for name, value in variables.items())
        return "".join(settings) + str(ServeArguments(tuple(words)))


class Failure(NamedTuple):
    setup: Setup
    startup: Startup
    backend: str | None  # the one that ran


def _shorter_context(failure: Failure) -> Iterator[Setup]:
    tokens = sure_tokens(failure.startup, failure.setup.gpus) or 0
    if tokens >= _SHORTEST_USEFUL_CONTEXT:
        yield failure.setup.setting("--max-model-len", tokens // 1024 * 1024)


def _fewer_sequences(failure: Failure) -> Iterator[Setup]:
    given = failure.setup.arguments.get("--max-num-seqs") or ""
    if fewer := int(given) // 2 if given.isdecimal() else _MODEST_SEQUENCES:
        yield failure.setup.setting("--max-num-seqs", fewer)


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
    "fewer-sequences": _fewer_sequences,
    "more-cards": _more_cards,
    "float16": _float16,
    "float32": _float32,
    "narrower-dtype": _narrower_dtype,
    "plain-cache": _plain_cache,
    "another-backend": _another_backend,
}
