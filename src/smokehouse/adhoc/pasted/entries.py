"""One entry of a list of packages, as pip prints it or as people type it."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from smokehouse.adhoc.pasted.mention import (
    COMPILED,
    NOT_FROM_AN_INDEX,
    WELL_KNOWN,
    Mention,
    exactly,
    package_name,
)
from smokehouse.adhoc.pasted.source import Source
from smokehouse.credentials import redact
from smokehouse.matrix.pins import Invalid, Pin, parse_requirement


class Kind(Enum):
    SURE = auto()  # It names packages, wherever it stands.
    LIKELY = auto()  # It names a package if it stands in a list, as `ray 2.9` or `pillow` does.
    HEADER = auto()  # A list starts here.
    FILLER = auto()  # It may stand in a list, and names nothing: a comment, an option, a rule.
    BLANK = auto()
    TALK = auto()


@dataclass(frozen=True)
class Line:
    kind: Kind
    mentions: tuple[Mention, ...] = ()
    indexes: tuple[str, ...] = ()
    constraints: tuple[Mention, ...] = ()


_NAME = r"[A-Za-z][\w.-]{0,99}+"
_EXTRAS = r"(?:\[[\w, -]{0,200}\])?"
_VERSION = r"v?(\d[\w.+!]{0,99})"
_CLAUSE = r"(?:===?|[~!<>]=|[<>]) *+v?\d[\w.+!*]{0,99}"
_PIN = re.compile(rf"{_NAME}{_EXTRAS} *+\(?{_CLAUSE}(?: *, *{_CLAUSE})*+\)?")
_WITH_A_MARKER = re.compile(rf"{_NAME}{_EXTRAS} *+; *+\(?(python|sys|os|platform|implementation)_")
_ADDRESS = re.compile(r"[a-z+]{3,12}://\S+|git@\S+")
_SOURCE_ADDRESS = re.compile(r"^(git|hg|svn|bzr)[+@]|\.(whl|git|zip|tar\.gz)([#?@]|$)")
_PATH = re.compile(r"(\.{0,2}|~)/\S+|\.(\[\S*\])?|\S+\.(whl|tar\.gz)")
_TABLE_ROW = re.compile(rf"({_NAME})(?:[ \t]++|( version)? ?: *+){_VERSION}(?: +\d\w*)?( +/.*)?")
_ONE_EQUALS_SIGN = re.compile(rf"({_NAME}) ?= ?[\"']?{_VERSION}[\"']?(?:=(\S+))?")
_NOT_PACKAGES = frozenset(
    {"python", "cuda", "cudnn", "nccl", "ubuntu", "debian", "driver", "gcc", "glibc", "os"}
    | {"hi", "hello", "help", "thanks", "thx", "cheers", "versions", "environment", "text", "bash"}
)


def read_entry(text: str, number: int, source: Source) -> Line:
    if named := re.match(rf"({_NAME}){_EXTRAS} *@ *(\S*[/:]\S*)", text):
        return Line(
            Kind.SURE, (_wheel(text, number, source) or from_address(named[2], number, named[1]),)
        )
    if _ADDRESS.fullmatch(text) or _PATH.fullmatch(text):
        kind = Kind.SURE if _SOURCE_ADDRESS.search(text) else Kind.LIKELY
        return Line(kind, (_wheel(text, number, source) or from_address(text, number),))
    if _PIN.match(text.lstrip("\"'[")) or _WITH_A_MARKER.match(text):
        return Line(Kind.SURE, _pins(text, number))
    if not (mention := _loose(text, number)) or mention.name in _NOT_PACKAGES:
        return Line(Kind.FILLER if mention else Kind.TALK)
    return Line(Kind.SURE if mention.name in WELL_KNOWN else Kind.LIKELY, (mention,))


def _pins(text: str, number: int) -> tuple[Mention, ...]:
    """One requirement with its marker, or else as many as follow each other before any talk."""
    with suppress(Invalid):
        return (_requirement(parse_requirement(text, Path()), number),)
    mentions, at = [], 0
    while found := _PIN.search(text, at):
        if not re.fullmatch(r"(?:[\s,;\"'\[+&]|\b(?:and|with)\b)*", text[at : found.start()]):
            break
        at, written = found.end(), found[0].rstrip(".")
        try:
            mentions.append(_requirement(parse_requirement(written, Path()), number))
        except Invalid:
            mentions.append(_unreadable(written, number))
    return tuple(mention for mention in mentions if mention.name not in _NOT_PACKAGES)


def _requirement(pin: Pin, number: int) -> Mention:
    return Mention(number, replace(pin, name=package_name(pin.name)))


def _unreadable(text: str, number: int) -> Mention:
    name = package_name(re.split(r"[^\w.-]", text)[0])
    return Mention(number, Pin(name), f"is written as `{text[:80]}`, which is not a requirement")


def _loose(text: str, number: int) -> Mention | None:
    """The forms that a setting or a remark may also have."""
    if re.fullmatch(rf"{_NAME}{_EXTRAS}", text) and not text.endswith("."):
        with suppress(Invalid):
            return _requirement(parse_requirement(text, Path()), number)
    if row := _TABLE_ROW.fullmatch(text):
        is_label = ":" in text[: row.start(3)]
        if not is_label or package_name(row[1]) in WELL_KNOWN:
            return exactly(number, row[1], row[3], NOT_FROM_AN_INDEX if row[4] else "")
    if (found := _ONE_EQUALS_SIGN.fullmatch(text)) and not found[1].isupper():  # not a variable
        is_of_conda = found[3] not in (None, "pypi_0") or found[1] == "pytorch"
        if not is_of_conda:
            return exactly(number, found[1], found[2])
        if package_name(found[1]) in COMPILED:
            return exactly(number, found[1], found[2], NOT_FROM_AN_INDEX)
    if (found := re.match(rf"({_NAME}) *[=<>~]", text)) and package_name(found[1]) in WELL_KNOWN:
        return _unreadable(text, number)
    return None


def at_address(name: str, address: str, number: int, source: Source) -> Mention:
    return _wheel(address, number, source) or from_address(address, number, name)


def _wheel(text: str, number: int, source: Source) -> Mention | None:
    """A wheel that can be read: one at a public address, or on this machine."""
    with suppress(Invalid, ValueError, RuntimeError, OSError):
        pin = parse_requirement(text, Path())
        if pin.url:
            return Mention(number, pin)
        if pin.path and (path := source.path_of(str(pin.path))).is_file():
            return Mention(number, replace(pin, path=path))
    return None


def from_address(address: str, number: int, name: str | None = None) -> Mention:
    egg = re.search(r"#egg=([\w.-]+)", address)
    address = redact(address)
    last = re.split(r"[#?]", address)[0].rstrip("/").rpartition("/")[2]
    released = re.match(r"(.+?)-(\d[\w.+!]*?)(-.*\.whl|\.tar\.gz|\.zip)$", last)
    if not name:
        stem = released[1] if released else re.split(r"\.git\b|[@\[]", last)[0]
        name = egg[1] if egg else stem.strip(".") or "the-project"
    unread = f"comes from {address[:200]}, not from an index, so its bytes are unknown"
    if released:
        return exactly(number, name, released[2], unread)
    return Mention(number, Pin(package_name(name)), unread)


def pins_in_talk(text: str, number: int) -> list[Mention]:
    found = re.findall(rf"(?<![\w.-])({_NAME})=={_VERSION}", text)
    return [exactly(number, *pin) for pin in found if package_name(pin[0]) in WELL_KNOWN]
