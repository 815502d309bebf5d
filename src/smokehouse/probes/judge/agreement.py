"""How far a server's answers are from a judge's, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_TIMES_THE_ROUNDING = 5


class Answer(NamedTuple):
    """To one request. Its numbers are positions by values."""

    numbers: Any
    expected_of: Callable[[Any], Any]  # It takes the judge's model.


def error_between(got: Sequence[Any], wanted: Sequence[Any], has_experts: bool) -> float:
    """The largest at any position.

    Rounding may give a token another expert, which is no fault and moves its numbers far. So with
    experts, an answer is as far off as the median of its positions.
    """
    errors = []
    for own, other in zip(got, wanted):
        differences = np.abs(np.asarray(own, np.float64) - other)
        if np.shape(own) != np.shape(other) or not np.isfinite(differences).all():
            return math.inf
        by_position = differences.max(axis=-1)
        errors.append(np.median(by_position) if has_experts else by_position.max())
    return float(max(errors, default=math.inf))


def allowed_for(rounding: float, least: float) -> float:
    """`rounding` is how far the judge itself moves if it rounds as the server must."""
    return float(f"{max(least, _TIMES_THE_ROUNDING * rounding):.2g}")
