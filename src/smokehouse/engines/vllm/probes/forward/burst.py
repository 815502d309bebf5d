"""More requests at once than a server runs at once. Each must end, and the queue must drain."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.probes.outcome import doing

TIMES = 4  # as many requests as the server runs at once
_PATH = "/v1/completions"
_SUBJECT = "a request of a burst"
_DROPPED_EVERY = 4
_LENGTHS = (60, 14, 125, 29, 120, 2, 62, 93, 57)  # Most need another page as they are answered.
_MOST_ROUNDS = 30  # of four tokens each, in which anything that was dropped would have ended too


def lengths_for(sequences: int, longest: int) -> list[int]:
    """Of the prompts, for a server that runs so many at once."""
    return [min(_LENGTHS[n % len(_LENGTHS)], longest) for n in range(TIMES * sequences)]


def _drop(server: Server, request: dict[str, Any], has_begun: bool) -> None:
    """After its first token, or while it most likely waits."""
    if has_begun:
        server.exchange(_PATH, {**request, "stream": True}, drops=True)
        return
    with contextlib.suppress(OSError), server.sent(_PATH, request):
        time.sleep(0.2)


def _drain(server: Server) -> bool:
    """A server reports its queue only after a step, so each look follows a request."""
    for _ in range(_MOST_ROUNDS):
        doing("waiting for a request after a burst", is_brief=True)
        request = {"prompt": [100], "max_tokens": 4, "ignore_eos": True}
        server.accepted("a request after a burst", *server.exchange(_PATH, request))
        counts = [server.metric(f"num_requests_{state}") for state in ("running", "waiting")]
        if not any(counts):
            return None not in counts
    raise server.failure(
        f"after a burst, {counts[0]:g} requests stay running and {counts[1]:g} waiting."
    )


def send_burst(
    server: Server, requests: Sequence[dict[str, Any]]
) -> tuple[dict[int, dict[str, Any]], str]:
    """Gives the choice in the answer to each that was not dropped, by its place, and a sentence."""
    pool, futures, choices = ThreadPoolExecutor(len(requests)), {}, {}
    for number, request in enumerate(requests):
        turn, place = divmod(number + 1, _DROPPED_EVERY)
        if place:
            futures[pool.submit(server.exchange, _PATH, request)] = number
        else:
            pool.submit(_drop, server, request, turn % 2 == 1)
    doing(f"waiting for the first of {len(requests)} requests that came at once", is_brief=True)
    for future in as_completed(futures):
        answer, number = json.loads(server.accepted(_SUBJECT, *future.result())), futures[future]
        count, wanted = answer["usage"]["completion_tokens"], requests[number]["max_tokens"]
        server.require(count == wanted, f"{_SUBJECT} has {count} tokens of {wanted}.")
        choices[number] = answer["choices"][0]
        left = len(futures) - len(choices)
        doing(f"waiting for {left} of {len(requests)} requests that came at once", is_brief=True)
    pool.shutdown()
    dropped = len(requests) - len(futures)
    text = f"It ended a burst of {len(requests)} requests, of which clients dropped {dropped}"
    text += ", and its queue drained." if _drain(server) else "."
    if preempted := server.metric("num_preemptions_total"):
        text += f" On the way it preempted {preempted:g}."
    return choices, text
