"""The edit of a preprocessed file by which each kernel's body depends on a condition."""

from __future__ import annotations

import re
from collections.abc import Iterator

# A kernel's number tells it from the other instances of its template, before it has a name.
_NUMBERING = (
    "template <class Text> __attribute__((host)) __attribute__((device)) "
    "constexpr int smokehouse_number_of(const Text &text) { unsigned n = 0; "
    "for (unsigned long i = 0; i < sizeof text; i++) n = n * 31 + text[i]; return n >> 1; }"
)
_BEFORE_BODY = (
    " constexpr int smokehouse_number = ::smokehouse_number_of(__PRETTY_FUNCTION__); "
    'asm volatile("// smokehouse %0" :: "n"(smokehouse_number)); if constexpr ({}) {{'
)
_AFTER_BODY = '} else asm volatile("trap;"); '
_BRACKETS = re.compile(  # and what may hold one: a directive, a string or a character
    r"""^\#.*|R"([^(]*)\((?s:.*?)\)\1"|"(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])*'|[(){};]""",
    re.MULTILINE,
)


def _body_after(source: str, start: int) -> tuple[int, int] | None:
    """A declaration has none."""
    depth = opening = 0
    for token in _BRACKETS.finditer(source, start):
        if token[0] == "{" and not depth:
            opening = token.end()
        depth += {"(": 1, "{": 1, ")": -1, "}": -1}.get(token[0], 0)
        if not depth and token[0] in ("}", ";"):
            return (opening, token.start()) if opening else None
    return None


def with_conditions(source: str, wanted: str) -> Iterator[str]:
    """The parts of a preprocessed file in which each kernel's body depends on `wanted`."""
    done = source.index("\n") + 1
    yield f"{source[:done]}{_NUMBERING}\n"
    for kernel in re.finditer(r"__attribute__\(\(global\)\)", source):
        if kernel.start() >= done and (body := _body_after(source, kernel.end())):
            start, end = body
            yield from (source[done:start], _BEFORE_BODY.format(wanted), source[start:end])
            yield _AFTER_BODY
            done = end
    yield source[done:]


def numbers_in(ptx: str) -> dict[str, int]:
    """By the kernels' names."""
    entries = (re.match(r"(?s)([\w$]+).*?// smokehouse (\d+)", e) for e in ptx.split(".entry ")[1:])
    return {entry[1]: int(entry[2]) for entry in entries if entry}
