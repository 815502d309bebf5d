"""The judge's verdict on a server's answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from smokehouse.probes.forward import cases
from smokehouse.probes.outcome import doing
from smokehouse.run.protocol import Comparison

from . import model as models
from .agreement import Answer, allowed_for, error_between
from .cutting import Config, has_experts

torch.set_grad_enabled(False)


@dataclass(frozen=True)
class Judge:
    model: Any
    config: Config
    has_eight_bits: bool  # in the server's activations, or its cache

    def _expected(self, answers: Sequence[Answer], model: Any = None) -> list[Any]:
        return [answer.expected_of(self.model if model is None else model) for answer in answers]

    def error_of(self, answers: Sequence[Answer], model: Any = None) -> float:
        got = [answer.numbers for answer in answers]
        return error_between(got, self._expected(answers, model), has_experts(self.config))

    def compare(self, answers: Sequence[Answer], dtype: str) -> Comparison:
        doing(f"computing the same with {models.NAME}")
        exact = self._expected(answers)
        with models.rounding(self.model, dtype, self.has_eight_bits):
            rounding = error_between(self._expected(answers), exact, has_experts(self.config))
        allowed = allowed_for(rounding, cases.tolerance(cases.LOG_PROBABILITIES, dtype, True))
        return cases.comparison_of(self.error_of(answers), allowed)

    def least_spoiled(self, answer: Answer, layers: int | None) -> tuple[float, str]:
        """The least error with one block of the first layers spoiled, and which block that is."""
        first = dict(list(models.layers_of(self.model).items())[:layers])
        errors = []
        for name, block in models.blocks_of(first).items():
            doing(f"spoiling {name}")
            with models.spoiled(block):
                errors.append((self.error_of([answer]), name))
        return min(errors, default=(0, "any layer"))

    def dropped_setting(self, answers: Sequence[Answer], allowed: float) -> str | None:
        """One without which the judge gives the server's numbers."""
        for setting, variant in models.variants(self.model, self.config):
            doing(f"computing it without {setting}")
            if all(self.error_of([answer], variant) <= allowed for answer in reversed(answers)):
                return setting
        return None
