"""A server with weights is asked for numbers, alone and under load. A mismatch is explained."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from smokehouse.engines.vllm.probes.forward import burst, questions, small_server
from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.forward.small_server import SmallModel
from smokehouse.portable.flags import Flags
from smokehouse.probes import witness
from smokehouse.probes.forward.cases import comparison_of
from smokehouse.probes.judge.agreement import Answer
from smokehouse.probes.outcome import Account, CannotTell, Mismatch, doing, mark
from smokehouse.run.protocol import Comparison, Known, Serving
from smokehouse.virtual_gpu import log as card_log

if TYPE_CHECKING:
    from smokehouse.probes.judge.comparing import Judge

_TRACED_TOKENS = 131  # No batch is padded to that many.
_PARTING = 0.1  # the relative error of a block's result, from which it is not the judge's
_ANOTHER_WAY = "do not serve with it: try another attention backend, or another release of vLLM."


@contextlib.contextmanager
def judging() -> Iterator[None]:
    """A failure of the judge is never the stack's."""
    try:
        yield
    except (CannotTell, Mismatch):
        raise
    except Exception as error:
        raise CannotTell(f"the judge fails on this model: {error!r:.300}") from error


def _require_all_computed() -> None:
    if card_log.read_log(Path(os.environ[card_log.VARIABLE])).only_launched:
        raise CannotTell("the card did not compute all of it.")


def _off_by(comparison: Comparison) -> str:
    if comparison.error is None:
        return "have NaNs, where there should be none"
    return f"are off by {comparison.error:.2g}, where {comparison.allowed:g} is allowed"


@dataclass(frozen=True)
class Trial:
    known: Known
    serving: Serving
    arguments: Flags
    model: SmallModel
    judge: Judge

    def _where_they_part(self, allowed: float) -> tuple[str, str]:
        """A sentence and a fix, from a server that runs eagerly and saves each block's result."""
        from smokehouse.probes.judge.model import outputs_of_blocks

        os.environ["SMOKEHOUSE_TRACE"] = trace = tempfile.mkdtemp()
        # What this server meets must not change the verdict on the one that was compared.
        card_log.start_log(Path(trace, "card"))
        os.environ |= {card_log.VARIABLE: f"{trace}/card", witness.EVENTS: f"{trace}/events"}
        Path(trace, "events").touch()
        tracing = ("--enforce-eager", "--worker-extension-cls=smokehouse_tracer.Tracer")
        server = self.model.start(self.known, self.serving, self.arguments, *tracing)
        request = questions.completion_request(_TRACED_TOKENS, 0)
        Path(trace, "tokens").write_text(str(_TRACED_TOKENS), encoding="utf-8")
        answer = questions.streamed_answer(server, request)
        server.end()
        _require_all_computed()
        if self.judge.error_of([answer]) <= allowed:
            sentence = (
                "Run eagerly it agrees, so the fault lies in torch.compile or the CUDA graphs."
            )
            return sentence, "add --enforce-eager, or pin another release of vLLM or torch."
        saved: dict[str, Any] = {}
        for file in Path(trace).glob("*.npz"):
            saved |= {_ending(name): values for name, values in np.load(file).items()}
        agreeing = []
        for name, wanted in outputs_of_blocks(self.judge.model, request["prompt"]).items():
            if (got := saved.get(_ending(name))) is None or got.shape != wanted.shape:
                continue
            errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
            if not np.quantile(errors, 0.75) <= _PARTING:
                return f"The first block that differs is {name}.", _ANOTHER_WAY
            agreeing.append(name)
        return f"On a prompt, {', '.join(agreeing)} agree." if agreeing else "", _ANOTHER_WAY

    def _explained(self, answers: list[Answer], allowed: float, generates: bool) -> tuple[str, str]:
        if setting := self.judge.dropped_setting(answers, allowed):
            fix = (
                f"pin a Transformers and a vLLM that read `{setting}`, or write it in config.json "
                "in the form that this stack reads."
            )
            return f"It computes as if config.json had no `{setting}`.", fix
        return self._where_they_part(allowed) if generates else ("", _ANOTHER_WAY)

    def _under_load(self, server: Server, alone: Comparison) -> tuple[Comparison, str]:
        lengths = burst.lengths_for(
            small_server.SEQUENCES, self.model.context - questions.NEW_TOKENS
        )
        requests = [questions.completion_request(n, seed) for seed, n in enumerate(lengths, 10)]
        choices, sentence = burst.send_burst(server, requests)
        answers = [questions.completion_answer(requests[n], choices[n]) for n in choices]
        doing("computing the burst's answers with Transformers")
        with judging():
            loaded = comparison_of(
                max(self.judge.error_of(answers), alone.error or 0), alone.allowed
            )
        if not loaded.is_right:
            text = f"its answers are right alone, but in a burst they {_off_by(loaded)}. {sentence}"
            raise Mismatch(text, _ANOTHER_WAY, Account(comparison=loaded, rests_on_numbers=True))
        return loaded, sentence

    def _spoiled(self, answer: Answer) -> tuple[float, str]:
        """A model that was cut down has a layer of each kind. Of another, the first serves."""
        count = None if self.model.is_cut_down else 1
        return self.judge.least_spoiled(answer, count)

    def _ask(self, server: Server) -> tuple[str, list[Answer]]:
        try:
            with judging():
                return questions.ask(server, self.model.folder, self.model.context)
        except Mismatch as failure:
            if failure.account.http_status != 400:  # with which it refuses a request of our making
                mark("counts")
            raise

    def compare(self, server: Server) -> Account:
        from smokehouse.probes.judge.model import NAME

        generates, load = "generate" in server.tasks, ""
        subject = (
            "cut down and with seeded weights" if self.model.is_cut_down else "with its weights"
        )
        _require_all_computed()
        numbers, answers = self._ask(server)
        with judging():
            comparison = self.judge.compare(answers, server.startup.dtype or "bfloat16")
        _require_all_computed()
        mark("counts")
        if not comparison.is_right:
            server.end()
            where, fix = "", _ANOTHER_WAY
            with contextlib.suppress(CannotTell, Mismatch), judging():
                where, fix = self._explained(answers, comparison.allowed, generates)
            text = f"{subject}, its {numbers} {_off_by(comparison)}, against {NAME}. {where}"
            raise Mismatch(text.strip(), fix, Account(comparison=comparison, rests_on_numbers=True))
        if generates:
            comparison, load = self._under_load(server, comparison)
        with judging():
            spoiled, block = self._spoiled(answers[-1])
        if spoiled <= comparison.allowed:
            return Account(load, why_unchecked=f"they would also pass with {block} spoiled")
        text = f"{subject.capitalize()}, its {numbers} agree with {NAME} to {comparison.error:.1e}"
        text += f" ({spoiled:.2g} or more with one block spoiled). {load}"
        return Account(text.strip(), comparison=comparison)


def _ending(name: str) -> str:
    """From the layer's number on, since the two name what lies above it differently."""
    return re.sub(r"^\D*\.(?=\d)", "", name)
