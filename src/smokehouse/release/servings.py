"""How each model has fared on one target."""

from dataclasses import dataclass

from smokehouse.release.evidence import TargetEvidence
from smokehouse.results.cells import ON_VIRTUAL_CARD, Memory, Numbers, Outcome, Rung

_GIB = 2**30


@dataclass(frozen=True)
class Serving:
    outcome: Outcome
    how: str
    memory: Memory | None = None
    numbers: Numbers | None = None
    rung: Rung | None = None  # that it passed on

    @property
    def shares(self) -> tuple[float, float]:
        """Of the card, in percent: the weights', and the cache's."""
        if not (memory := self.memory):
            return 0, 0
        whole = max(memory.card or 0, memory.weights + memory.cache)
        return 100 * memory.weights / whole, 100 * memory.cache / whole

    @property
    def memory_in_words(self) -> str:
        if not (memory := self.memory):
            return ""
        whole = f" of {memory.card / _GIB:.0f}" if memory.card else ""
        return f"weights {memory.weights / _GIB:.1f}, cache {memory.cache / _GIB:.1f}{whole} GiB"

    @property
    def numbers_in_words(self) -> str:
        if not (numbers := self.numbers):
            return ""
        if numbers.error is None or numbers.allowed is None:
            return f"numbers {numbers.outcome}"
        distance = f"off by {numbers.error:.2g}, of {numbers.allowed:.2g} allowed"
        return f"numbers {numbers.outcome}: {distance}"

    @property
    def facts(self) -> list[str]:
        return list(filter(None, (self.memory_in_words, self.numbers_in_words)))


def serving_of(model: str, evidence: TargetEvidence) -> Serving:
    """With no name, it is of the built-in one."""
    real = f"model-{model}" if model else "serving"
    virtual = ON_VIRTUAL_CARD + real
    for failure in reversed(evidence.blocking):
        if failure.check.name in (real, virtual):
            return Serving("fail", "fails", failure.check.memory, failure.check.numbers)
    passed = {run.check.name: run.check for run in evidence.checks if run.check.outcome == "pass"}
    for name, how in ((real, "served for real"), (virtual, "served virtually")):
        if check := passed.get(name):
            return Serving("pass", how, check.memory, check.numbers, check.rung)
    return Serving("not-run", "not run")
