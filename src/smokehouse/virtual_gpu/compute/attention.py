"""Attention from its definition, which the references of all attention kernels share."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import card
from .answering import Fault, require_within
from .views import clear, stays_zero

_MOST_SCORES = 2**25  # that are held at once


class Form(NamedTuple):
    """A query sees the keys from `left` before it to `right` after it. -1 sets no bound."""

    scale: float
    left: int = -1
    right: int = -1
    cap: float = 0.0
    aligns_first: bool = False  # The queries are the first tokens, and not the last.
    slopes: Tensor | None = None  # ALiBi's, by head
    sinks: Tensor | None = None  # by head
    bias: Tensor | None = None  # sequences by heads by queries by keys


def _attend_rows(
    q: Tensor, k: Tensor, v: Tensor, form: Form, first: int, total: int
) -> tuple[Tensor, Tensor]:
    """All are sequences by heads of keys by heads in a group by tokens by features."""
    scores = form.scale * q @ k.transpose(-1, -2)
    if form.cap > 0:
        scores = form.cap * torch.tanh(scores / form.cap)
    start = first if form.aligns_first else first + k.shape[-2] - total
    ahead = torch.arange(k.shape[-2]) - torch.arange(start, start + q.shape[-2])[:, None]
    by_head = (-1, *q.shape[1:3], 1, 1)
    if form.slopes is not None:
        scores -= form.slopes.float().reshape(by_head) * ahead.abs()
    if form.bias is not None:
        scores += form.bias[:, :, first : first + q.shape[-2]].unflatten(1, q.shape[1:3])
    if form.left >= 0:
        scores.masked_fill_(ahead < -form.left, -math.inf)
    if form.right >= 0:
        scores.masked_fill_(ahead > form.right, -math.inf)
    sums = scores.logsumexp(-1, keepdim=True)
    if form.sinks is not None:
        sums = torch.logaddexp(sums, form.sinks.float().reshape(by_head))
    sees_nothing = sums == -math.inf
    return (scores - sums.masked_fill(sees_nothing, 0)).exp() @ v, sums[..., 0]


def attend(q: Tensor, k: Tensor, v: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """All are sequences by tokens by heads by features. Also gives each softmax's log of a sum."""
    count, length, heads, _ = q.shape
    if stays_zero(v):
        return q.new_zeros(1).expand(count, length, heads, v.shape[-1]), torch.zeros(
            count, length, heads
        )
    q = q.float().unflatten(2, (k.shape[2], -1)).permute(0, 2, 3, 1, 4)
    k, v = (each.float().transpose(1, 2)[:, :, None] for each in (k, v))
    step = max(1, _MOST_SCORES // max(1, count * heads * k.shape[-2]))
    parts = [
        _attend_rows(q[..., i : i + step, :], k, v, form, i, length) for i in range(0, length, step)
    ]
    output, sums = (torch.cat(each, 3).flatten(1, 2).transpose(1, 2) for each in zip(*parts))
    return output, sums


class Gather(NamedTuple):
    """Where the keys and values of some sequences of one length lie."""

    k: Tensor
    v: Tensor
    places_of: Callable[[Tensor, int], Tensor]  # It raises if one lies outside.

    def __call__(self, sequences: Tensor, length: int) -> tuple[Tensor, Tensor]:
        places = self.places_of(sequences, length)
        k, v = (picked(each, places).flatten(1, -3)[:, :length] for each in (self.k, self.v))
        return k, v


def from_pages(k: Tensor, v: Tensor, pages_of: Callable[[Tensor, int], Tensor]) -> Gather:
    """The caches are pages by tokens by heads by features."""

    def places_of(sequences: Tensor, length: int) -> Tensor:
        pages = pages_of(sequences, -(-length // k.shape[1])).long()
        require_within(pages, len(k), "the page")
        return pages

    return Gather(k, v, places_of)


def from_table(k: Tensor, v: Tensor, table: Tensor) -> Gather:
    """The table has a row of pages for each sequence."""

    def pages_of(sequences: Tensor, count: int) -> Tensor:
        if count > table.shape[1]:
            reason = f"it needs {count} pages from a table of {table.shape[1]}"
            raise Fault(card.ILLEGAL_ADDRESS, reason)
        return table[sequences, :count]

    return from_pages(k, v, pages_of)


def from_rows(k: Tensor, v: Tensor, starts: Tensor) -> Gather:
    def places_of(sequences: Tensor, length: int) -> Tensor:
        rows = starts[sequences, None].long() + torch.arange(length)
        require_within(rows, len(k), "the key")
        return rows

    return Gather(k, v, places_of)


def picked(table: Tensor, indices: Tensor) -> Tensor:
    """A CPU cannot index a tensor of 8-bit floats."""
    if table.element_size() > 1:
        return table[indices]
    return table.view(torch.uint8)[indices].view(table.dtype)


def attend_ragged(
    q: Tensor,
    starts: Tensor,
    lengths: Sequence[tuple[int, int]],
    gather: Gather,
    attend_some: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    output: Tensor,
    sums: Tensor | None,
) -> None:
    """`lengths` has each sequence's queries and keys. Those of one size go together.

    `attend_some` takes their queries, keys and values, and their numbers in the batch.
    """
    if is_zero := stays_zero(q):  # The values come from the same zeros as the queries.
        clear(output)
    alike = defaultdict(list)
    for sequence, (queries, keys) in enumerate(lengths):
        if queries > 0:
            alike[queries, max(keys, 0)].append(sequence)
    for (queries, keys), members in alike.items():
        sequences = torch.tensor(members)
        rows = starts[sequences, None].long() + torch.arange(queries)
        require_within(rows, len(q), "the query")
        if is_zero:
            gather.places_of(sequences, keys)
            continue
        values, own_sums = attend_some(picked(q, rows), *gather(sequences, keys), sequences)
        output[rows] = values.to(output.dtype)
        if sums is not None:
            sums[rows] = own_sums
