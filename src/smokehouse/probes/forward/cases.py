"""The batches that attention kernels are given, and the one comparison behind every number."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from smokehouse.probes.forward import reference
from smokehouse.probes.installed import require
from smokehouse.probes.outcome import Account, Mismatch, doing
from smokehouse.run.protocol import Comparison, Known

# The largest absolute error, by dtype. Attention's outputs are of the order of 1. On a GPU,
# float32 may be multiplied as TF32, which is as coarse as float16.
ATTENTION = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
LOG_PROBABILITIES = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 3e-1}
HEADS, KV_HEADS = 4, 2
# Each sequence's queries and keys. No length fills a page or a tile.
PREFILL = ((1, 1), (37, 37), (130, 130), (7, 7))
DECODE = ((1, 3), (1, 37), (1, 301))


def tolerance(table: dict[str, float], dtype: str, on_gpu: bool) -> float:
    return table["float16" if on_gpu and dtype == "float32" else dtype]


def largest_error(got: Any, wanted: Any) -> float:
    """Infinite for a NaN, for a wrong shape, and for no numbers at all."""
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    if got.shape != wanted.shape or not got.size or not np.isfinite(got).all():
        return math.inf
    return float(np.abs(got - wanted).max())


def comparison_of(error: float, allowed: float) -> Comparison:
    return Comparison(error if math.isfinite(error) else None, allowed)


def require_close(subject: str, error: float, allowed: float) -> Comparison:
    comparison = comparison_of(error, allowed)
    if not comparison.is_right:
        wrong = f"is off by {error:.2g}, where {allowed:g} is allowed"
        message = f"{subject} {wrong if math.isfinite(error) else 'has NaNs, or numbers missing'}."
        fix = "do not serve with it here: pin another build, or choose another backend or dtype."
        raise Mismatch(message, fix, Account(comparison=comparison, rests_on_numbers=True))
    return comparison


def exact_in_any_dtype(values: Any) -> Any:
    """Eight significant bits, as bfloat16 has, and nothing too small for float16."""
    mantissa, exponent = np.frexp(values)
    return np.where(abs(values) < 2**-14, 0, np.ldexp(np.round(mantissa * 256) / 256, exponent))


class Batch(NamedTuple):
    """Ragged sequences, end to end: tokens by heads by features."""

    q: Any
    k: Any
    v: Any
    q_lengths: list[int]
    kv_lengths: list[int]

    @property
    def scale(self) -> float:
        return float(self.q.shape[-1] ** -0.5)

    def expected(self) -> Any:
        queries = np.split(self.q, starts(self.q_lengths)[1:-1])
        keys, values = (np.split(each, starts(self.kv_lengths)[1:-1]) for each in (self.k, self.v))
        sequences = zip(queries, keys, values)
        return np.concatenate([reference.attention(q, k, v, self.scale) for q, k, v in sequences])

    def paged(self, page_size: int) -> Paged:
        """The pages are shuffled, so a kernel that ignores their table reads the wrong ones."""
        counts = [-(-length // page_size) for length in self.kv_lengths]
        order = np.random.RandomState(1).permutation(sum(counts))
        pages = np.split(order, starts(counts)[1:-1])
        slots = np.concatenate(
            [
                own[np.arange(length) // page_size] * page_size + np.arange(length) % page_size
                for own, length in zip(pages, self.kv_lengths)
            ]
        )
        k, v = np.zeros((2, sum(counts) * page_size, *self.k.shape[1:]))
        k[slots], v[slots] = self.k, self.v
        table = np.array([np.pad(own, (0, max(counts) - len(own))) for own in pages])
        shape = (-1, page_size, *self.k.shape[1:])
        return Paged(k.reshape(shape), v.reshape(shape), table, counts, order, slots)


class Paged(NamedTuple):
    k: Any  # pages by tokens by heads by features
    v: Any
    table: Any  # each sequence's pages
    counts: list[int]
    order: Any  # the same pages, end to end
    slots: Any  # each token's place


def starts(lengths: Sequence[int]) -> Any:
    return np.cumsum([0, *lengths])


def batch(lengths: Sequence[tuple[int, int]], head_size: int = 128) -> Batch:
    random = np.random.RandomState(0)  # whose numbers no release of NumPy changes
    q_lengths, kv_lengths = map(list, zip(*lengths))
    q = 2 * random.standard_normal((sum(q_lengths), HEADS, head_size))
    k, v = random.standard_normal((2, sum(kv_lengths), KV_HEADS, head_size))
    return Batch(*map(exact_in_any_dtype, (q, k, v)), q_lengths, kv_lengths)  # type: ignore[call-arg]


def tensor(values: Any, dtype: str, device: str) -> Any:
    torch = require("torch")
    return torch.tensor(np.asarray(values), dtype=getattr(torch, dtype), device=device)


def judge(
    kernel: str,
    attend: Callable[[Batch, str, str], Any],
    known: Known,
    phases: Sequence[str] = ("prefill", "decode"),
) -> Account:
    errors = dict.fromkeys(known.dtypes, 0.0)
    allowed = {dtype: tolerance(ATTENTION, dtype, bool(known.capability)) for dtype in errors}
    for dtype in errors:
        for phase in phases:
            doing(f"running {kernel}'s {phase} in {dtype}")
            given = batch(PREFILL if phase == "prefill" else DECODE)
            device = "cuda" if known.capability else "cpu"
            output = attend(given, dtype, device).double().cpu().numpy()
            error = largest_error(output, given.expected())
            require_close(f"{kernel}'s {phase} in {dtype}", error, allowed[dtype])
            errors[dtype] = max(errors[dtype], error)
    listing = ", ".join(f"{error:.1e} in {dtype}" for dtype, error in errors.items())
    closest = max(errors, key=lambda dtype: errors[dtype] / allowed[dtype])  # to failing
    text = f"{kernel} agrees with the float64 reference to {listing}."
    return Account(text, comparison=Comparison(errors[closest], allowed[closest]))
