"""When a probe is made stricter, the results that it gave before stop counting."""

from fnmatch import fnmatchcase

from smokehouse.results.cells import Check

ON_VIRTUAL_CARD = "launch-"  # before the name of a forward check, it names the same on that rung
# By a glob for the checks' names. Any other check is at its first.
_REVISIONS = {
    "flash-attn-op": 2,
    "triton-kernel": 2,
    "selector": 2,
    "gemma2-*": 3,
    "serving": 3,
    "model-*": 2,
}


def revision_of(check: str) -> int:
    name = check.removeprefix(ON_VIRTUAL_CARD)
    return next((number for glob, number in _REVISIONS.items() if fnmatchcase(name, glob)), 1)


def is_outdated(check: Check) -> bool:
    if "gemma2-" in check.name and check.outcome == "pass" and not check.limit:
        return False  # Only what counts as a refusal has changed.
    return (check.revision or 1) < revision_of(check.name)
