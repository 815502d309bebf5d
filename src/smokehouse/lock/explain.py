"""uv's refusals, retold in the matrix's terms."""

import re
from collections import Counter

from smokehouse.errors import Broken, SmokehouseError, Unavailable, tail
from smokehouse.lock.uv import DEADLINE, ResolverInput, Unresolved
from smokehouse.matrix.pins import PIN_KEYS
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.session import network_fix

_NAME = r"([a-z0-9][a-z0-9-]*)"
_NO_WHEEL = rf"Wheels are required for `{_NAME}`|{_NAME}\S* has no (?:usable )?wheels"
_ABSENT = rf"{_NAME} was not found in the|there (?:are|is) no versions? of {_NAME}"
_KEYS = {package: key for key, package in PIN_KEYS.items()}


class OtherPython(Broken):
    """The stack may resolve for another."""


def undated(stack: Stack) -> Unavailable:
    return Unavailable(
        f"the index gives no upload times, so {stack.name} cannot be resolved as of a date.",
        "write `as-of: none` in the stack, or lock against an index that has the dates.",
        stack.where("as-of"),
    )


def _names(pattern: str, text: str) -> list[str]:
    """The packages that a pattern finds, the most often named first."""
    found = Counter(next(filter(None, match.groups())) for match in re.finditer(pattern, text))
    return [name for name, _ in found.most_common()]


def without_wheel(failure: Unresolved) -> list[str]:
    """Packages with no wheel that fits, or with no release left on the index."""
    return _names(_NO_WHEEL, failure.output) or _names(_ABSENT, failure.output)


def _reasoning(output: str) -> str:
    text = output.partition("No solution found")[2].partition("cause:")[2].partition("\nhint:")[0]
    text = re.sub(r"\byou require\b|this-stack depends on", "the stack asks for", text)
    text = re.sub(r"(your|this-stack's) requirements are unsatisfiable", "it cannot be met", text)
    return tail("\n".join(line.strip() for line in text.splitlines()), 6)


def explain(
    failure: Unresolved, wanted: ResolverInput, stack: Stack, catalog: Catalog
) -> SmokehouseError:
    output = failure.output
    if failure.timed_out:
        return Unavailable(
            f"uv found no answer for {stack.name} in {DEADLINE} s.",
            "if the index is not slow, a dependency probably has no wheel, and uv is trying every "
            "older release. Pin more of the stack, or set `as-of` near this vLLM's release.",
            stack.where(),
        )
    if "is missing an upload date" in output or "has no publish time" in output:
        return undated(stack)
    if "No solution found" not in output or re.search(r"hint:.*(\b40[13]\b|network was)", output):
        return Unavailable(
            f"uv could not resolve {stack.name}:\n{tail(output)}", network_fix(output)
        )
    if (lacking := without_wheel(failure)) and not catalog.sources.offline:
        catalog.on_indexes(lacking[0])  # Raises if the index refuses us, which uv calls absence.
    cause, fix, package = _diagnosis(failure, wanted, stack)
    message = f"{stack.name} cannot be locked: {cause}\n{_reasoning(output)}"
    return (OtherPython if package == "python" else Broken)(message, fix, stack.where(package))


def _diagnosis(failure: Unresolved, wanted: ResolverInput, stack: Stack) -> tuple[str, str, str]:
    """The cause, the fix, and the key or package whose line is to blame."""
    output = failure.output
    late = re.search(rf"`{_NAME}` was filtered by `exclude-newer`.*published at ([\d-]+)", output)
    if late and stack.pin(late[1]):
        cause = f"{stack.pin(late[1])} was uploaded on {late[2]}, after {wanted.as_of}."
        return cause, f"set `as-of` to {late[2]} or later.", "as-of"
    if re.search(r"requested Python version|(requires|depends on) Python ?[<>=~]", output):
        return f"a package does not support Python {stack.python}.", "change `python`.", "python"
    for name in without_wheel(failure)[:1]:
        lacks = "has no wheel" if _names(_NO_WHEEL, output) else "has no such release"
        system = f"for Python {stack.python} and glibc {wanted.glibc} on {stack.arch}"
        if pin := stack.pin(name):
            fix = "correct the pin or `python`, or name its wheel or its index in the stack."
            return f"{pin} {lacks} {system}.", fix, name
        later = f" If a release of {late[2]} is the one, move `as-of`." if late else ""
        return (
            f"its dependency {name} {lacks} {system}. "
            "Only a release with no wheel at all is built from its sdist.",
            f"list a wheel of it under `packages`, or leave it out: `omit: {{{name}: why}}`."
            + later,
            "",
        )
    mentioned = [p for p in stack.pins if re.search(rf"(?<![\w-]){p.name}[=<>~!\[ ,]", output)]
    for pin in sorted(mentioned, key=lambda pin: pin.name == "vllm")[:1]:
        setting = f"`{_KEYS[pin.name]}`" if pin.name in _KEYS else f"{pin.name} in `packages`"
        fix = f"change or remove {setting}, or force it with `overrides: [{pin.name}]`."
        if pin.name == "vllm":
            fix = "force a version of the disputed package under `overrides`, or move `as-of`."
        return f"{pin} conflicts with what another package requires.", fix, pin.name
    return "its requirements conflict.", "force a version under `overrides`.", ""
