"""After a failure, try the likely changes until one passes or the time is spent."""

import time
from collections.abc import Callable
from typing import NamedTuple

from smokehouse.adhoc.run.trial import Trial
from smokehouse.engines.vllm.remedies import Failure, Setup, remedy_for

MOST_TRIES = 6


class Tried(NamedTuple):
    setup: Setup
    trial: Trial


def _changes_after(tried: Tried) -> list[Setup]:
    setup, trial = tried
    remedy = remedy_for(trial.check.detail)
    if trial.check.outcome != "fail" or not remedy:
        return []
    failure = Failure(setup, trial.startup, trial.backend)
    return [changed for changes in remedy.changes for changed in changes(failure)]


def try_fixes(first: Tried, seconds: float, run: Callable[[Setup, float], Trial]) -> list[Tried]:
    """A change that ends in another fault is built on: more cards, and then a shorter context."""
    end = time.monotonic() + seconds
    waiting, seen = _changes_after(first), {first.setup}
    tried: list[Tried] = []
    while waiting and len(tried) < MOST_TRIES and (left := end - time.monotonic()) > 0:
        setup = waiting.pop(0)
        if setup in seen:
            continue
        seen.add(setup)
        tried.append(Tried(setup, run(setup, left)))
        if tried[-1].trial.check.outcome == "pass":
            break
        waiting = [*_changes_after(tried[-1]), *waiting]
    return tried
