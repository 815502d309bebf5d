"""One line of a list of packages, as pip prints it or as people type it."""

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
from smokehouse.credentials import redact
from smokehouse.errors import BadInput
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


_LONGEST_LINE = 50_000  # A whole `pip freeze` on one line is a tenth of that.
_NAME = r"[A-Za-z][\w.-]{0,99}+"
_EXTRAS = r"(?:\[[\w, -]{0,200}\])?"
_VERSION = r"v?(\d[\w.+!]{0,99})"
_CLAUSE = r"(?:===?|[~!<>]=|[<>]) *+v?\d[\w.+!*]{0,99}"
_PIN = re.compile(rf"{_NAME}{_EXTRAS} *+\(?{_CLAUSE}(?: *, *{_CLAUSE})*+\)?")
_ADDRESS = re.compile(r"[a-z+]{3,12}://\S+|git@\S+")
_SOURCE_ADDRESS = re.compile(r"^(git|hg|svn|bzr)[+@]|\.(whl|git|zip|tar\.gz)([#?@]|$)")
_PATH = re.compile(r"(\.{0,2}|~)/\S+|\.(\[\S*\])?|\S+\.(whl|tar\.gz)")
_BULLET = re.compile(r"([-*+•]|\d{1,3}[.)]) +")
_PIP_INSTALL = re.compile(r"(?:.{0,80}[$#%!] ?|RUN |(?:\S*python\S* -m |uv ))*pip3? install ")
_HEADER = re.compile(r"(?i)(# )?(package|name) +version\b.*|.{0,80}\bpip3? (freeze|list)\b.{0,80}")
_TABLE_ROW = re.compile(rf"({_NAME})(?:[ \t]++|( version)? ?: *+){_VERSION}(?: +\d\w*)?( +/.*)?")
_ONE_EQUALS_SIGN = re.compile(rf"({_NAME}) ?= ?[\"']?{_VERSION}[\"']?(?:=(\S+))?")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--index")
_INCLUDE_OPTIONS = ("-r", "--requirement", "-c", "--constraint")
_OTHER_OPTIONS_WITH_A_VALUE = re.compile(
    r"-t|--(target|prefix|python|trusted-host|(no|only)-binary|hash|index-strategy|torch-backend)"
)
_NOT_PACKAGES = frozenset(
    {"python", "cuda", "cudnn", "nccl", "ubuntu", "debian", "driver", "gcc", "glibc", "os"}
    | {"hi", "hello", "help", "thanks", "thx", "cheers", "versions", "environment", "text", "bash"}
)


def read_line(text: str, number: int, previous: str, source: str) -> Line:
    if not text:
        return Line(Kind.BLANK)
    if len(text) > _LONGEST_LINE:
        return Line(Kind.TALK)
    if command := _PIP_INSTALL.match(text):
        return _arguments(text[command.end() :], number, previous, source)
    if _HEADER.fullmatch(text):
        return Line(Kind.HEADER)
    if re.match(r"#|[-=: ]+$", text):
        return Line(Kind.FILLER)
    if _is_option_of_pip(text):
        return _arguments(text, number, previous, source)
    if bullet := _BULLET.match(text):
        text = text[bullet.end() :]
    text = re.split(r"\s#|\s--hash", text, maxsplit=1)[0].strip(" ,")
    if text[:1] in "\"'" and text[-1:] == text[:1] and text.count(text[:1]) == 2:
        text = text[1:-1]
    return _entry(text, number)


def _is_option_of_pip(text: str) -> bool:
    option = re.split("[ =]", text)[0]
    flags = ("-e", "--editable", "--pre", "--no-index", "--prefer-binary", "--require-hashes")
    is_known = option in (*_INDEX_OPTIONS, *_INCLUDE_OPTIONS, *flags)
    return is_known or bool(_OTHER_OPTIONS_WITH_A_VALUE.fullmatch(option))


def _arguments(text: str, number: int, previous: str, source: str) -> Line:
    """Those of `pip install`, which a requirements file may also hold."""
    text = re.sub(r"(--[a-z-]+)=", r"\1 ", re.split(r"\s(?:#|&&|;|\|)", text)[0])
    words = iter(word.strip("\"'") for word in re.findall(r"\"[^\"]*\"|'[^']*'|\S+", text))
    mentions, indexes = [], []
    for word in words:
        if word in _INCLUDE_OPTIONS:
            fix = "join the files into one."
            raise BadInput("another file is included here.", fix, f"{source}:{number}")
        if word in _INDEX_OPTIONS:
            indexes.append(redact(next(words, "")))
        elif word in ("-e", "--editable"):
            # Where the address gives no name, pip freeze has it in a comment on the line before.
            noted = re.fullmatch(rf"# Editable .*\(({_NAME})==(\S+)\)", previous)
            address = next(words, "")
            mentions.append(_from_address(address, number, noted[1] if noted else None))
        elif _OTHER_OPTIONS_WITH_A_VALUE.fullmatch(word):
            next(words, None)
        elif not word.startswith("-"):
            entry = _entry(word, number)
            if entry.kind is Kind.TALK:
                break
            mentions += entry.mentions
    return Line(Kind.SURE if mentions else Kind.FILLER, tuple(mentions), tuple(indexes))


def _entry(text: str, number: int) -> Line:
    if named := re.match(rf"({_NAME}){_EXTRAS} *@ *(\S*[/:]\S*)", text):
        return Line(Kind.SURE, (_wheel(text, number) or _from_address(named[2], number, named[1]),))
    if _ADDRESS.fullmatch(text) or _PATH.fullmatch(text):
        kind = Kind.SURE if _SOURCE_ADDRESS.search(text) else Kind.LIKELY
        return Line(kind, (_wheel(text, number) or _from_address(text, number),))
    if _PIN.match(text.lstrip("\"'[")):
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


def at_address(name: str, address: str, number: int) -> Mention:
    return _wheel(address, number) or _from_address(address, number, name)


def _wheel(text: str, number: int) -> Mention | None:
    """A wheel that can be read: one at a public address, or on this machine."""
    with suppress(Invalid, ValueError, RuntimeError, OSError):
        pin = parse_requirement(text, Path())
        if pin.url or (pin.path and pin.path.is_file()):
            return Mention(number, pin)
    return None


def _from_address(address: str, number: int, name: str | None = None) -> Mention:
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
