"""The stack and its lock with another vLLM. As little else moves as that allows."""

from dataclasses import replace
from datetime import date, timedelta

from smokehouse.adhoc.lenient import offers_for
from smokehouse.errors import BadInput, Broken, Unavailable, suggest
from smokehouse.lock.dates import release_day
from smokehouse.lock.dependencies import SdistBuilder
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.update import Upgrade, updated_lock
from smokehouse.matrix.pins import PIN_KEYS, Pin, parse_pin
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog

_COMPANIONS = [name for name in PIN_KEYS.values() if name != "vllm"]


def wanted_vllm(stack: Stack, written: str | None, catalog: Catalog) -> Pin:
    """The newest release, unless one is named."""
    offers = offers_for(Pin("vllm"), stack.python, catalog)
    releases = [each.version for each in offers if not (each.yanked or each.version.is_prerelease)]
    if not written and not releases:
        raise Unavailable("the index has no release of vLLM.", "check the index.")
    pin = parse_pin("vllm", written or str(max(releases)), stack.matrix_file.parent)
    if not pin.version:
        raise BadInput(f"`{written}` is not one version.", "write it like --to 0.36.0.")
    if not (pin.file or offers_for(pin, stack.python, catalog)):
        message = f"the index has no wheel of {pin} for Python {stack.python}."
        raise BadInput(message, suggest(pin.version, map(str, releases)))
    return pin


def _with_vllm(stack: Stack, vllm: Pin, catalog: Catalog) -> Stack:
    pins = [vllm, *(pin for pin in stack.pins if pin.name != "vllm" or pin.extras)]
    as_of = stack.as_of
    if isinstance(as_of, date) and (day := release_day(vllm, stack, catalog)) and day > as_of:
        as_of = day + timedelta(days=1)
    return replace(stack, pins=tuple(pins), as_of=as_of)


def proposed(
    stack: Stack, old: Lock, vllm: Pin, catalog: Catalog, builder: SdistBuilder
) -> tuple[Stack, Lock]:
    """Where the stack's torch, xformers or FlashInfer no longer fits, they follow vLLM."""

    def locked(wanted: Stack, start: Lock) -> tuple[Stack, Lock]:
        own = Catalog(wanted, catalog.sources)
        return wanted, updated_lock(wanted, own, start, Upgrade(), builder)

    moved = _with_vllm(stack, vllm, catalog)
    following = [pin for pin in moved.pins if pin.name in _COMPANIONS and not pin.file]
    try:
        return locked(moved, old)
    except Broken:
        if not following:
            raise
    free = tuple(replace(pin, specifier="") if pin in following else pin for pin in moved.pins)
    _, lock = locked(replace(moved, pins=free), old)
    pins = (
        replace(pin, specifier=f"=={lock.versions[pin.name]}") if pin in following else pin
        for pin in moved.pins
    )
    return locked(replace(moved, pins=tuple(pins)), lock)


def settings_that_move(before: Stack, after: Stack, written: str | None) -> dict[str, str]:
    """By their keys in the matrix. `written` is the new vLLM as it was named."""
    settings = {}
    for key, name in PIN_KEYS.items():
        old, new = (
            next((p for p in stack.pins if p.name == name), None) for stack in (before, after)
        )
        if new and new != old:
            settings[key] = str(written if new.file else new.version)
    if after.cuda != before.cuda:
        settings["cuda"] = str(after.cuda)
    if after.as_of != before.as_of:
        settings["as-of"] = str(after.as_of)
    return settings
