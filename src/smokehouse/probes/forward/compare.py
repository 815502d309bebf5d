"""The one comparison behind every number that the forward rung judges, on any hardware."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from smokehouse.probes.outcome import Mismatch

# The largest absolute error, by dtype. Attention's outputs are of the order of 1. On a GPU,
# float32 may be multiplied as TF32, which is as coarse as float16.
ATTENTION = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
LOG_PROBABILITIES = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 3e-1}


def tolerance(table: dict[str, float], dtype: str, on_gpu: bool) -> float:
    return table["float16" if on_gpu and dtype == "float32" else dtype]


def largest_error(got: Any, wanted: Any) -> float:
    """Infinite for a NaN, for a wrong shape, and for no numbers at all."""
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    if got.shape != wanted.shape or not got.size or not np.isfinite(got).all():
        return math.inf
    return float(np.abs(got - wanted).max())


def require_close(subject: str, error: float, allowed: float) -> None:
    if not error <= allowed:
        wrong = f"is off by {error:.2g}, where {allowed:g} is allowed"
        raise Mismatch(
            f"{subject} {wrong if math.isfinite(error) else 'has NaNs, or numbers missing'}.",
            "do not serve with it here: pin another build, or choose another backend or dtype.",
        )
