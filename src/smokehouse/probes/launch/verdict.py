"""What a probe's result comes to, once the card's log is read beside it."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ...virtual_gpu.log import Gap, Kernel, Log, Refusal
from ..cuda_errors import LACK_OF_MEMORY, fix_for_rule
from ..outcome import demangled

_STILL_LAUNCHING = 10  # seconds before a hang's end
_OF_VALUES = ("AssertionError", "IndexError", "RuntimeError", "ValueError", "ZeroDivisionError")
_OF_THE_STACK = re.compile(r"(?i)support|capabilit|sm_?\d|dtype|memory|cache|cuda|version|compil")
_SOON = 200  # launches, which is a few layers
_AT_RUN_TIME = "run-time compilers"


def with_card_log(result: dict[str, Any], log: Log, expect: dict[str, Any]) -> dict[str, Any]:
    names = _short_names([kernel.name for kernel in log.kernels])
    result = result | {"launches": log.launches, "kernels": sorted(set(names))}
    said = "" if result["outcome"] == "pass" else f"\nThe probe said: {result['detail']}"
    if said and expect.get("memory_is_assumed") and LACK_OF_MEMORY.search(said):
        cause = f"it does not fit a {expect['card']['name']}. Name your own card in `targets`."
        return _changed(result, "not-run", cause + said)
    if not expect.get("means_to_be_refused") and (refusal := _culprit(result, log)):
        wheel = _wheel_of(refusal.kernel.library)
        fix = fix_for_rule(refusal.rule, refusal.reason, wheel, expect)
        said = said or "\nThe stack did not notice, and went on without that kernel's result."
        result = _changed(result, "fail", _describe(refusal, wheel) + said, fix)
        return result | {"found": {"wheel": wheel}}
    if log.gaps:
        return _changed(result, "not-run", _describe_gaps(log.gaps) + said)
    has_hung = result["detail"].startswith("hung")
    if has_hung and _has_just_read(log):
        cause = "it hung soon after reading a number from the card, which computes none."
        return _changed(result, "not-run", cause + said)
    if has_hung and time.time() - log.last_launch < _STILL_LAUNCHING:
        cause = "it kept launching kernels, and may have waited for a number that none computes."
        return _changed(result, "not-run", cause + said)
    if _may_follow_from_a_number(result, log):
        cause = "it failed soon after reading a number from the card, which computes none."
        return _changed(result, "not-run", cause + said)
    if result["outcome"] != "pass" or not expect.get("on_virtual_card"):
        return result
    if not log.launches:
        if result.get("limit"):  # The engine refused the model, as it may.
            return result
        return _changed(result, "not-run", "nothing was launched on the virtual card.")
    return result | {"detail": f"{result['detail']} {_describe_launches(log)}"}


def _changed(
    result: dict[str, Any], outcome: str, detail: str, fix: str | None = None
) -> dict[str, Any]:
    return result | {"outcome": outcome, "detail": detail, "fix": fix, "limit": None, "found": {}}


def _may_follow_from_a_number(result: dict[str, Any], log: Log) -> bool:
    """As when a vision model keeps the pictures that are not blank, and finds none."""
    raised = result.get("found", {}).get("raised")
    if not (raised and raised["uses_the_card"] and _has_just_read(log)):
        return False
    return raised["kind"] in _OF_VALUES and not _OF_THE_STACK.search(raised["text"])


def _has_just_read(log: Log) -> bool:
    return bool(log.launches_at_reading) and log.launches - log.launches_at_reading <= _SOON


def _culprit(result: dict[str, Any], log: Log) -> Refusal | None:
    """A refused launch always counts. Programs make other calls just to see if they work."""
    if lost := next((each for each in log.refusals if each.is_launch), None):
        return lost
    if result["outcome"] == "pass":
        return None
    output = result["detail"] + result["log"]
    return next((each for each in reversed(log.refusals) if _shows(each, output)), None)


def _shows(refusal: Refusal, output: str) -> bool:
    return refusal.error in output or (refusal.rule == "driver" and "too old" in output)


def _describe(refusal: Refusal, wheel: str | None) -> str:
    subject = _subject(refusal.kernel, wheel)
    return f'the card refuses {subject} with "{refusal.error.rstrip(".")}": {refusal.reason}.'


def _subject(kernel: Kernel, wheel: str | None) -> str:
    subject = f"the kernel {_short_names([kernel.name])[0]}" if kernel.name else "a call"
    if wheel:
        return f"{subject} of {_in_wheel(kernel.library)}, from {wheel},"
    if kernel.library:
        return f"{subject} of {Path(kernel.library).name}, which was compiled at run time,"
    return subject


def _describe_gaps(gaps: list[Gap]) -> str:
    first = gaps[0]
    caller = f", which {_in_wheel(first.caller)} asked for" if first.caller else ""
    detail = f"the virtual card does not implement {first.call}{caller}."
    if first.call == "cuGetExportTable":
        detail += " That library carries a CUDA runtime of its own, which needs the real driver."
    if others := list(dict.fromkeys(gap.call for gap in gaps if gap.call != first.call)):
        detail += f" Nor does it implement {', '.join(others[:5])}."
    return detail


def _describe_launches(log: Log) -> str:
    wheels = Counter(_wheel_of(kernel.library) or _AT_RUN_TIME for kernel in log.kernels)
    sources = ", ".join(f"{count} from {wheel}" for wheel, count in wheels.most_common())
    return f"The card accepted {log.launches:,} launches. Its kernels: {sources or 'none'}."


def _short_names(symbols: list[str]) -> list[str]:
    """A C++ kernel's name without its namespaces and template arguments, which fill pages."""
    names = []
    for name in demangled(symbols, "--no-params"):
        names.append(name.partition("<")[0].rpartition("::")[2].rpartition(" ")[2] or name)
    return names


def _in_wheel(library: str) -> str:
    return re.sub(r".*/(site|dist)-packages/", "", str(Path(library).resolve()))


@functools.cache
def _wheels_by_library() -> dict[str, str]:
    wheels = {}
    for distribution in importlib.metadata.distributions():
        for file in re.findall(
            r"(?m)^([^,\n]+\.so[\d.]*),", distribution.read_text("RECORD") or ""
        ):
            wheels[file] = distribution.metadata["Name"]
    return wheels


def _wheel_of(library: str) -> str | None:
    return _wheels_by_library().get(_in_wheel(library)) if library else None
