"""The card's C half, which is loaded into this process already. See c/card/work.c."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from contextvars import ContextVar
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

HAD_WORK, HAS_READ, WAS_REFUSED = 1, 2, 4
ILLEGAL_ADDRESS, ASSERT = 700, 710
_Work = ctypes.CFUNCTYPE(None, c_void_p)
_BRIEF, _SLOW = ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE  # The second lets other threads run.
_PROCESS = ctypes.CDLL(None)


def _function(kind: Any, name: str, result: Any, *parameters: Any) -> Any:
    return kind(result, *parameters)((f"vg_{name}", _PROCESS))


is_answered = _function(_BRIEF, "is_answered", c_bool)
begin_answer = _function(_BRIEF, "begin_answer", None)
end_answer = _function(_BRIEF, "end_answer", c_int)
is_capturing = _function(_BRIEF, "is_capturing", c_bool, c_void_p)
is_allocated = _function(_BRIEF, "is_allocated", c_bool, c_void_p, c_size_t)
is_weightless = _function(_BRIEF, "is_weightless", c_bool)
is_warming_up = _function(_BRIEF, "is_warming_up", c_bool)
is_zero = _function(_BRIEF, "is_zero", c_bool, c_void_p, c_size_t, c_uint64)
clear = _function(_BRIEF, "clear", None, c_void_p, c_size_t)
number_of_shared = _function(_BRIEF, "number_of_shared", c_uint64, c_void_p)
join = _function(_BRIEF, "join", c_void_p, c_char_p, c_int, c_int)
send = _function(_SLOW, "send", None, c_void_p, c_int, c_void_p, c_size_t)
receive = _function(_SLOW, "receive", c_bool, c_void_p, c_int, c_void_p, c_size_t)
_launch_host = _function(_BRIEF, "cuLaunchHostFunc", c_int, c_void_p, _Work, c_void_p)
_raise_fault = _function(_BRIEF, "raise_fault", None, c_int, c_char_p, c_char_p)
_log_work = _function(_BRIEF, "log_work", None, c_char_p, c_char_p)

_captured: list[Callable[[], None]] = []
replayed_node = ContextVar("replayed_node", default=0)


def _replay_node(number: int) -> None:
    outer = replayed_node.set(number)
    _captured[number - 1]()
    replayed_node.reset(outer)


_replay = _Work(_replay_node)


def capture(stream: int, work: Callable[[], None]) -> None:
    """Make it a node of the graph that is being captured."""
    _captured.append(work)
    _launch_host(stream, _replay, len(_captured))


def raise_fault(status: int, operator: str, reason: str) -> None:
    _raise_fault(status, operator.encode(), " ".join(reason.split())[:500].encode())


@functools.cache
def log_work(how: str, operator: str) -> None:
    _log_work(how.encode(), " ".join(operator.split())[:300].encode())
