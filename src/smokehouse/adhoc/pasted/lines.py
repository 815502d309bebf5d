"""One line of a list, or the arguments of `pip install`, with the files that they include."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from smokehouse.adhoc.pasted.entries import Kind, Line, from_address, read_entry
from smokehouse.adhoc.pasted.mention import MAX_PINS, Mention
from smokehouse.adhoc.pasted.source import Source
from smokehouse.credentials import redact

LONGEST_LINE = 50_000  # A whole `pip freeze` on one line is a tenth of that.
_BULLET = re.compile(r"([-*+•]|\d{1,3}[.)]) +")
_HEADER = re.compile(r"(?i)(# )?(package|name) +version\b.*|.{0,80}\bpip3? (freeze|list)\b.{0,80}")
_HASH = re.compile(r"--hash[= ]sha256:([0-9a-f]{64})\b")
_OF_INDEXES = (
    *("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--index", "--default-index"),
)
_OF_REQUIREMENTS = ("-r", "--requirement", "--requirements")
_OF_CONSTRAINTS = ("-c", "--constraint", "--constraints")
_SWITCHES = ("--pre", "--no-index", "--prefer-binary", "--require-hashes")
_OTHERS_WITH_A_VALUE = re.compile(
    r"-[tpC]|--(target|prefix|root|src|python(-version|-platform)?|platform|trusted-host|hash"
    r"|(no|only)-binary|(index|upgrade)-strategy|torch-backend|cache-dir|(default-)?timeout|retries"
    r"|proxy|cert|log|config-settings?|root-user-action|progress-bar|use-feature|link-mode|prerelease)"
)


def continued(lines: Iterable[str]) -> list[str]:
    """Joined where a backslash continues them. A comment keeps each joined line's place."""
    whole: list[str] = []
    parts: list[str] = []
    for line in lines:
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            whole += [" ".join(parts), *["#"] * (len(parts) - 1)]
            parts = []
    return [*whole, " ".join(parts).strip()]


def read_line(text: str, number: int, previous: str, source: Source) -> Line:
    if not text:
        return Line(Kind.BLANK)
    if len(text) > LONGEST_LINE:
        return Line(Kind.TALK)
    if _HEADER.fullmatch(text):
        return Line(Kind.HEADER)
    if re.match(r"#|[-=: ]+$", text):
        return Line(Kind.FILLER)
    if _is_option_of_pip(text):
        words = re.findall(r"\"[^\"]*\"|'[^']*'|\S+", re.split(r"\s#", text)[0])
        return read_arguments([word.strip("\"'") for word in words], number, previous, source)
    if bullet := _BULLET.match(text):
        text = text[bullet.end() :]
    text = re.split(r"\s#", text, maxsplit=1)[0]
    hashes, text = frozenset(_HASH.findall(text)), re.split(r"\s--hash", text)[0].strip(" ,")
    if text[:1] in "\"'" and text[-1:] == text[:1] and text.count(text[:1]) == 2:
        text = text[1:-1]
    line = read_entry(text, number, source)
    return replace(line, mentions=tuple(replace(each, hashes=hashes) for each in line.mentions))


def _is_option_of_pip(text: str) -> bool:
    option = next(_split_options(text.split()[:1]))
    known = (*_OF_INDEXES, *_OF_REQUIREMENTS, *_OF_CONSTRAINTS, *_SWITCHES, "-e", "--editable")
    return option in known or bool(_OTHERS_WITH_A_VALUE.fullmatch(option))


def _split_options(words: Iterable[str]) -> Iterator[str]:
    """`--index-url=X`, `-rbase.txt` and `-Ur base.txt` as an option and then its value."""
    for word in words:
        found = re.fullmatch(r"(--[a-z-]+)=(.*)|(-[rc])(\S+\.(?:txt|in))|-[qUv]+([rce])", word)
        if not found:
            yield word
        elif found[5]:
            yield f"-{found[5]}"
        else:
            yield from (part for part in found.groups() if part is not None)


def read_arguments(arguments: Sequence[str], number: int, previous: str, source: Source) -> Line:
    """Those of `pip install`, which a requirements file may also hold. Talk ends them."""
    mentions: list[Mention] = []
    constraints: list[Mention] = []
    indexes: list[str] = []
    words = _split_options(arguments)
    for word in words:
        if word in (*_OF_REQUIREMENTS, *_OF_CONSTRAINTS):
            included = read_included(next(words, ""), number, source)
            (mentions if word in _OF_REQUIREMENTS else constraints).extend(included.mentions)
            constraints += included.constraints
            indexes += included.indexes
        elif word in _OF_INDEXES:
            indexes.append(redact(next(words, "")))
        elif word in ("-e", "--editable"):
            # Where the address gives no name, pip freeze has it in a comment on the line before.
            noted = re.fullmatch(r"# Editable .*\(([\w.-]{1,100})==(\S+)\)", previous)
            mentions.append(from_address(next(words, ""), number, noted[1] if noted else None))
        elif _OTHERS_WITH_A_VALUE.fullmatch(word):
            next(words, None)
        elif "$" in word or word.startswith(("--override", "--group", "--exclude")):
            fix = "write the packages out, or check what was installed with --env or --image."
            raise source.refuse(number, f"`{redact(word)[:80]}` cannot be followed here.", fix)
        elif not word.startswith("-"):
            entry = read_entry(word, number, source)
            if entry.kind is Kind.TALK:
                break
            mentions += entry.mentions
    kind = Kind.SURE if mentions or constraints else Kind.FILLER
    return Line(kind, tuple(mentions), tuple(indexes), tuple(constraints))


def read_included(written: str, number: int, source: Source) -> Line:
    """A requirements file. It is no pasted text, so it has no talk."""
    other, text = source.open(written, number)
    texts = continued(line.strip() for line in text.split("\n"))
    mentions: list[Mention] = []
    constraints: list[Mention] = []
    indexes: list[str] = []
    for at, (previous, own) in enumerate(zip(["", *texts], texts, strict=False), start=1):
        line = read_line(own, at, previous, other)
        if line.kind is Kind.TALK:
            raise other.refuse(at, "this is not a requirement of pip.", "write it as `name==1.2`.")
        mentions += [replace(each, file=each.file or other.name) for each in line.mentions]
        constraints += [replace(each, file=each.file or other.name) for each in line.constraints]
        indexes += line.indexes
        if len(mentions) + len(constraints) > 10 * MAX_PINS:
            raise other.refuse(at, f"more than {10 * MAX_PINS} entries.", "keep one environment.")
    return Line(Kind.SURE, tuple(mentions), tuple(indexes), tuple(constraints))
