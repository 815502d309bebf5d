"""Pasted text as one environment. All that has one meaning is read, and the rest is named."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from smokehouse.adhoc.pasted.conda import read_conda
from smokehouse.adhoc.pasted.lines import Kind, Line, pins_in_talk, read_line
from smokehouse.adhoc.pasted.locks import read_locked
from smokehouse.adhoc.pasted.mention import (
    MAX_PINS,
    NOT_FROM_AN_INDEX,
    Mention,
    Pasted,
    exactly,
    joined,
)
from smokehouse.errors import BadInput

_NAME = r"([A-Za-z][\w.-]{0,99}+)"
_VERSION = r"v?(\d[\w.+!]{0,99})"
_GAP = r"[ \t]++"
_COLON = r"[ \t]*+:[ \t]*+"

_START = rf"PyTorch version{_COLON}"
_PIP_ROW = rf"\[pip3?\]{_GAP}{_NAME}(?:==|{_GAP})v?([^\s`]{{1,100}})"
_PIP_SHOW = (
    rf"(?m)^Name: {_NAME}\nVersion: {_VERSION}((?:\n(?!Name:)[A-Z][\w -]{{1,30}}:.*){{0,15}})"
)
_SGLANG_ROW = r"\s++[\w.-]{1,99}+: (?:.{1,60}(?=\n)|\w+ Not \w+|\d[\w.+!]*+)"
_SGLANG = rf"PyTorch: \d[\w.+!]*+(?=\s++sglang: )(?:{_SGLANG_ROW})*+"
_PACKAGE_OF_MODULE = {"PIL": "pillow", "zmq": "pyzmq", "multipart": "python-multipart"}
_HEADINGS = {
    "torch": rf"(?:{_START}|pytorch\.version{_COLON}){_VERSION}",
    "vllm": rf"vLLM Version{_COLON}v?(\d[\w.+!]{{0,99}}|dev\b)",
}
# For each setting, the first pattern that is found counts.
_SETTINGS = {
    "python": (
        rf"Python version{_COLON}(3\.\d+)",
        r"Python: (3\.\d+)\.\d+\S* [(|]",
        rf"(?m)^(?:- )?python(?:{_GAP}|==?)(3\.\d+)",
        rf"build\.python_version{_COLON}(3\.\d+)",
    ),
    "glibc": (rf"Libc version{_COLON}glibc-(\d+\.\d+)", r"with-glibc(\d+\.\d+)"),
    "arch": (rf"(?:Architecture{_COLON}|OS: .{{1,60}}?\(|Linux-\S{{1,80}}-)(aarch64|x86_64)",),
    "driver": (rf"Driver version{_COLON}(\d{{3}}(?:\.\d+)*)",),
}
_GPUS = (
    r"(?m)GPU [\d,]+: *+(.{1,60}?)(?= GPU [\d,]+[: ]| Nvidia driver| \(|\s*$)",
    rf"gpu\.compute_capability{_COLON}(\d+\.\d)",
)
MAX_TEXT = 2**20
_ONE_ENVIRONMENT = "keep one environment."


class Reports:
    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", text))]

    def _find(self, pattern: str) -> Iterator[tuple[int, re.Match[str]]]:
        for found in re.finditer(pattern, self._text, re.I):
            yield bisect_right(self._line_starts, found.start()), found

    def pip_rows(self) -> list[list[Mention]]:
        """Those of each report."""
        starts = [found.start() for _, found in self._find(_START)]
        by_report = defaultdict(list)
        for line, found in self._find(_PIP_ROW):
            unread = NOT_FROM_AN_INDEX if found[2] == "@" else ""
            row = exactly(line, found[1], found[2], unread)
            by_report[bisect_right(starts, found.start())].append(row)
        return list(by_report.values())

    def headings(self) -> Iterator[Mention]:
        for name, pattern in _HEADINGS.items():
            for line, found in self._find(pattern):
                yield exactly(line, name, found[1])
        for line, found in self._find(_PIP_SHOW):
            unread = NOT_FROM_AN_INDEX if "Editable project location" in found[3] else ""
            yield exactly(line, found[1], found[2], unread)

    def sglang_rows(self) -> Iterator[Mention]:
        """A package that it could not import is taken to be absent."""
        for _, report in self._find(_SGLANG):
            for row in re.finditer(rf"{_NAME}: (?!Module Not Found)(\S+)", report[0]):
                line = bisect_right(self._line_starts, report.start() + row.start())
                name = _PACKAGE_OF_MODULE.get(row[1], row[1])
                if name == "flashinfer" and not row[2].startswith(("0.0.", "0.1.")):
                    name = "flashinfer-python"  # The package was renamed, and its module was not.
                yield exactly(line, name, row[2])

    def settings(self) -> dict[str, str]:
        settings = {}
        for key, patterns in _SETTINGS.items():
            for pattern in patterns:
                lines = {found[1]: line for line, found in self._find(pattern)}
                if len(lines) > 1:
                    (first, here), (second, there), *_ = lines.items()
                    message = f"{key} is {first} on line {here}, and {second} on line {there}."
                    raise BadInput(message, "keep one environment.", f"{self._source}:{there}")
                if lines:
                    (settings[key],) = lines
                    break
        return settings

    def gpus(self) -> list[str]:
        names = (found[1] for pattern in _GPUS for _, found in self._find(pattern))
        return list(dict.fromkeys(names))


def read_pasted(text: str, source: str) -> Pasted:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if locked := read_locked(text, source):
        return locked
    if len(text) > MAX_TEXT:
        raise BadInput(f"larger than {MAX_TEXT >> 20} MiB.", "keep the environment alone.", source)
    conda, text = read_conda(text, source)
    texts = _plain_lines(text)
    lines = [
        read_line(own, number, previous, source)
        for number, (previous, own) in enumerate(zip(["", *texts], texts, strict=False), start=1)
    ]
    reports = Reports("\n".join(texts), source)
    pip_rows = reports.pip_rows()
    reported = [
        *(row for rows in pip_rows for row in rows),
        *reports.headings(),
        *reports.sglang_rows(),
    ]
    lists, lone = _lists(lines)

    packages = _Packages(source)
    packages.add([*reported, *conda.of_pip, *(mention for own in lists for mention in own)])
    # Beside a report, one line such as `vllm==0.5` is more often "it worked with" than a fact.
    packages.add(lone, may_be_overruled=bool(pip_rows))
    # collect_env may list another conda environment than the one that ran, so pip's rows win.
    packages.add(conda.others, may_be_overruled=True)
    packages.pass_over(conda.passed_over)
    for rivals in (pip_rows, lists):
        _refuse_two_environments(rivals, source)
    for number, (own, line) in enumerate(zip(texts, lines, strict=True), start=1):
        if line.kind in (Kind.TALK, Kind.SURE):
            marked = {mention.name for mention in line.mentions if mention.pin.marker}
            packages.pass_over(m for m in pins_in_talk(own, number) if m.name not in marked)
    if not packages.found:
        fix = "give the output of `vllm collect-env`, `pip freeze` or `conda list`, or a lock."
        raise BadInput("no package and version was found.", fix, source)
    has_header = any(line.kind is Kind.HEADER for line in lines)
    return Pasted(
        is_listing=bool(reported or has_header or conda.is_listing),
        packages=list(packages.found.values()),
        of_conda=conda.builds,
        passed_over=packages.passed_over,
        indexes=list(
            dict.fromkeys([*conda.indexes, *(index for line in lines for index in line.indexes)])
        ),
        settings=conda.settings | reports.settings(),
        gpus=reports.gpus(),
    )


def _plain_lines(text: str) -> list[str]:
    """Without what terminals, Markdown and web pages add. Each line keeps its number."""
    text = re.sub(r"\x1b\[[\d;]*m|\\(?=[\[\]_])|\*\*|```\w*|\ufeff", "", text)
    text = text.translate(str.maketrans("\xa0`“”‘’", "  \"\"''"))  # noqa: RUF001
    lines: list[str] = []
    continued: list[str] = []
    for line in text.splitlines():
        if line.lstrip("> ").startswith("|"):  # a row of a table
            line = line.replace("|", " ")
        line = line.lstrip("> \t").rstrip()
        continued.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            lines += [" ".join(continued), *["#"] * (len(continued) - 1)]
            continued = []
    return [*lines, " ".join(continued).strip()]


def _lists(lines: Sequence[Line]) -> tuple[list[list[Mention]], list[Mention]]:
    """The lists, which talk or a header ends; and the pins that stand alone."""
    is_a_plain_file = all(line.kind is not Kind.TALK for line in lines)
    lists, lone = [], []
    for block in _split(lines, at=(Kind.TALK, Kind.HEADER)):
        mentions: list[Mention] = []
        for paragraph in [block] if is_a_plain_file else _split(block, at=(Kind.BLANK,)):
            if any(line.kind in (Kind.SURE, Kind.HEADER) for line in paragraph):
                mentions += [mention for line in paragraph for mention in line.mentions]
        if len(mentions) > 1 or block[0].kind is Kind.HEADER:
            lists.append(mentions)
        else:
            lone += mentions
    return lists, lone


def _split(lines: Sequence[Line], at: tuple[Kind, ...]) -> list[list[Line]]:
    groups: list[list[Line]] = []
    for line in lines:
        if line.kind in at or not groups:
            groups.append([])
        groups[-1].append(line)
    return groups


def _refuse_two_environments(lists: Sequence[Sequence[Mention]], source: str) -> None:
    """Lists that share packages, while each has one of its own, are not of one environment."""
    first_lines: dict[frozenset[str], int] = {}
    for mentions in filter(None, lists):
        first_lines.setdefault(frozenset(each.name for each in mentions), mentions[0].line)
    if len(first_lines) > MAX_PINS:
        raise BadInput(f"more than {MAX_PINS} lists.", _ONE_ENVIRONMENT, source)
    for (first, here), (second, there) in combinations(first_lines.items(), 2):
        if first & second and first - second and second - first:
            message = (
                f"there are two lists that differ: that of line {here} has {min(first - second)}, "
                f"and that of line {there} has {min(second - first)}."
            )
            raise BadInput(message, _ONE_ENVIRONMENT, f"{source}:{there}")


class _Packages:
    def __init__(self, source: str) -> None:
        self._source = source
        # By name and marker, since a name may have a line for each platform or Python.
        self.found: dict[tuple[str, str], Mention] = {}
        self.passed_over: list[Mention] = []

    def agrees_with(self, mention: Mention) -> bool:
        known = self.found.get((mention.name, mention.pin.marker))
        return bool(known and joined(known.pin, mention.pin))

    def pass_over(self, mentions: Iterable[Mention]) -> None:
        self.passed_over += [mention for mention in mentions if not self.agrees_with(mention)]

    def add(self, mentions: Iterable[Mention], may_be_overruled: bool = False) -> None:
        settled = set(self.found) if may_be_overruled else set()
        for mention in mentions:
            key = mention.name, mention.pin.marker
            if key in settled and not self.agrees_with(mention):
                self.passed_over.append(mention)
            elif key in self.found:
                self.found[key] = self._joined(self.found[key], mention)
            else:
                self.found[key] = mention
            if len(self.found) > MAX_PINS:
                raise BadInput(f"more than {MAX_PINS} packages.", _ONE_ENVIRONMENT, self._source)

    def _joined(self, first: Mention, second: Mention) -> Mention:
        if pin := joined(first.pin, second.pin):
            decisive = first if pin.specifier == first.pin.specifier else second
            return replace(decisive, pin=pin, unread=first.unread or second.unread)
        first, second = sorted((first, second), key=lambda mention: mention.line)
        message = (
            f"{first.name} is listed as {first} and as {second}, on lines {first.line} and "
            f"{second.line}."
        )
        raise BadInput(message, _ONE_ENVIRONMENT, f"{self._source}:{second.line}")
