"""What conda writes: `conda list` in each of its forms, and environment.yml."""

import json
import re
from bisect import bisect_right
from dataclasses import dataclass, field, replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from smokehouse.adhoc.pasted.entries import Kind
from smokehouse.adhoc.pasted.lines import read_line
from smokehouse.adhoc.pasted.mention import COMPILED, Mention, exactly, package_name
from smokehouse.adhoc.pasted.source import Source
from smokehouse.document import Node, parse_document
from smokehouse.errors import BadInput
from smokehouse.hardware.targets import ARM
from smokehouse.matrix.pins import Pin

_NAME = r"(?P<name>\w[\w.-]{0,99}+)"
_VERSION = r"(?P<version>\d[\w.+!]{0,99}+)"
# Such as py3.10_cuda12.1_0, h7f8727e_0 or 2_gnu. pip's packages have pypi_0.
_BUILD = r"(?P<build>(?:py\d|cuda\d|cpu_)[\w.]{0,99}|[a-z\d_]{0,99}_\d+\w{0,20}|\d+_\w{1,40})\b"
_GAP = r"[ \t\xa0]++"
_START, _END = r"(?m)^[> \t]*+", r"[ \t]*+$"
_OF_A_REPORT = re.compile(rf"\[conda\\?\]{_GAP}{_NAME}{_GAP}{_VERSION}{_GAP}{_BUILD}")
_ROWS = (
    re.compile(rf"{_START}{_NAME}{_GAP}{_VERSION}{_GAP}{_BUILD}(?:{_GAP}\S+)?{_END}"),
    re.compile(rf"{_START}{_NAME}={_VERSION}=(?P<build>[\w.]+){_END}"),  # --export
    re.compile(  # --explicit
        rf"{_START}\w+://\S*/(?P<name>[\w.-]+)-{_VERSION}-(?P<build>[\w.]+)"
        rf"\.(?:conda|tar\.bz2)(?:#\S+)?{_END}"
    ),
)
_JSON_ROW = re.compile(r'\{[^{}]*+(?<=["\s])\}')
_DEPENDENCIES = re.compile(r"(?m)^dependencies:.*+(?:\n(?:[ \t#\]-].*+|(?=\n)))*+")
# People also write `dependencies:` above a list of pins.
_OF_AN_ENVIRONMENT = re.compile(
    r"(?m)^(name|channels|prefix):|[-{] *pip:|[-\[] *python[=<>]|\w::\w+="
)
_SPEC = re.compile(
    rf"(?:\S+::)?{_NAME} *(?P<version>[^ ]*?)(?:[= ](?P<build>[a-z*][\w.*]*|\d+_\w+))?"
)
_IS_CONDAS = "is conda's build, not an index's, so its bytes are unknown"


@dataclass
class Conda:
    of_pip: list[Mention] = field(default_factory=list)  # what environment.yml has pip install
    others: list[Mention] = field(default_factory=list)  # Any other list overrules these.
    builds: list[Mention] = field(default_factory=list)  # An index's wheel may stand for these.
    passed_over: list[Mention] = field(default_factory=list)
    constraints: list[Mention] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    is_listing: bool = False

    def add(self, mention: Mention, build: str, is_of_a_report: bool = False) -> None:
        is_python = bool(re.search(r"(?<![a-z])py[h\d_]", build))
        if mention.name == "python":
            found = re.match(r"==(3\.\d+)", mention.pin.specifier)
            self.settings |= {"python": found[1]} if found and not is_of_a_report else {}
        elif build == "pypi_0":
            self.others.append(mention)
        elif mention.name in COMPILED or ("cuda" in build and is_python):
            self.others.append(replace(mention, unread=_IS_CONDAS))
        elif is_of_a_report or mention.unread or (build and not is_python):
            self.passed_over.append(mention)  # A library, or of another environment.
        else:
            self.builds.append(mention)


def read_conda(text: str, source: Source) -> tuple[Conda, str]:
    """With the text that is left for others to read, in which each line keeps its number."""
    conda = Conda()
    if re.search(r"(?m)(^# platform: |\"(platform|subdir)\": \"|://\S+/)linux-aarch64", text):
        conda.settings["arch"] = ARM
    if _OF_AN_ENVIRONMENT.search(text) and (found := _DEPENDENCIES.search(text)):
        padding = "\n" * text.count("\n", 0, found.start())
        document = parse_document((padding + found[0]).encode(errors="replace"), source.name)
        _add_dependencies(conda, document.nearest("dependencies"), source)
        text = text[: found.start()] + _blank(found[0]) + text[found.end() :]
    line_starts = [0, *(each.end() for each in re.finditer("\n", text))]
    for row in _OF_A_REPORT.finditer(text):
        mention = exactly(bisect_right(line_starts, row.start()), row["name"], row["version"])
        conda.add(mention, row["build"], is_of_a_report=True)
    for start, name, version, build in _rows(text):
        conda.add(exactly(bisect_right(line_starts, start), name, version), build)
        conda.is_listing = True
    for pattern in _ROWS:
        text = pattern.sub("#", text)
    return conda, text


def _blank(text: str) -> str:
    return re.sub(r"[^\n]+", "#", text)


def _rows(text: str) -> list[tuple[int, str, str, str]]:
    """Where each starts, and its name, version and build."""
    rows = []
    for pattern in _ROWS:
        rows += [(r.start(), r["name"], r["version"], r["build"]) for r in pattern.finditer(text)]
    for found in _JSON_ROW.finditer(text):
        try:
            row = json.loads(found[0])
        except (ValueError, RecursionError):
            continue
        if "name" in row and "version" in row:  # `pip list --format=json` has no builds.
            build = row.get("build_string", "pypi_0")
            rows.append((found.start(), str(row["name"]), str(row["version"]), str(build)))
    return rows


def _add_dependencies(conda: Conda, dependencies: Node, source: Source) -> None:
    for item in dependencies.value if isinstance(dependencies.value, list) else []:
        of_pip = item.child("pip")
        if of_pip and isinstance(of_pip.value, list):
            for entry in of_pip.value:
                _add_of_pip(conda, entry, source)
        elif isinstance(item.value, str) and (spec := _SPEC.fullmatch(_tight(item.value))):
            conda.add(_of_spec(item.line, spec["name"], spec["version"]), spec["build"] or "")
        elif not (of_pip and of_pip.value is None):
            fix = "write `- name=1.2`, or `- pip:` with a list under it."
            raise BadInput("this is not one of conda's dependencies.", fix, f"{source}:{item.line}")


def _tight(spec: str) -> str:
    return re.sub(r"(?<=[<>=,]) +", "", spec)


def _add_of_pip(conda: Conda, entry: Node, source: Source) -> None:
    line = read_line(entry.value if isinstance(entry.value, str) else "", entry.line, "", source)
    if line.kind in (Kind.TALK, Kind.BLANK):
        fix = "write it as `- name==1.2`."
        raise BadInput("this is not a requirement of pip.", fix, f"{source}:{entry.line}")
    conda.of_pip += line.mentions
    conda.indexes += line.indexes
    conda.constraints += line.constraints


def _of_spec(line: int, name: str, version: str) -> Mention:
    """To conda, `=1.2` is any 1.2.x."""
    if plain := re.fullmatch(r"=?(\d[\w.]*?)(\.?\*)?", version):
        is_whole = plain[1].count(".") >= 2 and not plain[2]
        version = f"=={plain[1]}" if is_whole else f"=={plain[1]}.*"
    try:
        return Mention(line, Pin(package_name(name), str(SpecifierSet(version))))
    except InvalidSpecifier:
        return Mention(line, Pin(package_name(name)), _IS_CONDAS)
