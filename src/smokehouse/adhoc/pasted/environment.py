"""Pasted text as one environment. All that has one meaning is read, and the rest is named."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from smokehouse.adhoc.pasted.conda import read_conda
from smokehouse.adhoc.pasted.dockerfile import Build, is_a_dockerfile
from smokehouse.adhoc.pasted.entries import Kind, Line, pins_in_talk
from smokehouse.adhoc.pasted.lines import continued, read_line
from smokehouse.adhoc.pasted.locks import read_structured
from smokehouse.adhoc.pasted.mention import (
    MAX_PINS,
    Mention,
    Pasted,
    joined,
)
from smokehouse.adhoc.pasted.reports import Reports
from smokehouse.adhoc.pasted.shell import Script
from smokehouse.adhoc.pasted.source import Source, with_plain_newlines
from smokehouse.credentials import redact
from smokehouse.errors import BadInput

MAX_TEXT = 2**20
_ONE_ENVIRONMENT = "keep one environment."


def read_pasted(text: str, source: Source) -> Pasted:
    text = with_plain_newlines(text)
    pasted = read_structured(text, source)
    if not pasted and len(text) > MAX_TEXT:
        raise BadInput(f"larger than {MAX_TEXT >> 20} MiB.", "keep the environment alone.", source)
    text = _as_typed(text)
    if not pasted and is_a_dockerfile(text):
        build = Build(text, source)
        settings = {"python": build.python} if build.python else {}
        pasted = replace(_of_script(build.script), settings=settings)
    pasted = pasted or _read_text(text, source)
    if not (pasted.packages or pasted.server):
        fix = "give the output of `vllm collect-env`, `pip freeze` or `conda list`, or a lock."
        raise BadInput("no package and version was found.", fix, source)
    if pasted.is_whole:
        return pasted
    packages = _Packages(source.name)
    packages.add(pasted.packages)
    if not pasted.installs:  # Each of those has its own.
        named = {each.name for each in pasted.packages}
        packages.add(each for each in pasted.constraints if each.name in named)
    indexes = list(dict.fromkeys(map(redact, pasted.indexes)))
    return replace(pasted, packages=list(packages.found.values()), indexes=indexes)


def _as_typed(text: str) -> str:
    """Without what terminals and web pages add."""
    text = re.sub(r"\x1b\[[\d;]*m|\ufeff", "", text)
    return text.translate(str.maketrans("\xa0“”‘’", " \"\"''"))  # noqa: RUF001


def _of_script(script: Script) -> Pasted:
    return Pasted(
        script.mentions,
        indexes=script.indexes,
        constraints=script.constraints,
        installs=script.installs if script.is_a_sequence else (),
        server=script.server,
        remarks=script.remarks,
    )


def _read_text(text: str, source: Source) -> Pasted:
    """Lists, reports and commands, with any talk between them."""
    conda, text = read_conda(text, source)
    texts, script, lines = _plain_lines(text), Script(source), []
    for number, (previous, own) in enumerate(zip(["", *texts], texts, strict=False), start=1):
        is_a_command = script.read(own, number)
        lines.append(
            Line(Kind.FILLER) if is_a_command else read_line(own, number, previous, source)
        )
    reports = Reports("\n".join(texts), source.name)
    pip_rows = reports.pip_rows()
    reported = [
        *(row for rows in pip_rows for row in rows),
        *reports.headings(),
        *reports.sglang_rows(),
    ]
    lists, lone = _lists(lines)

    packages = _Packages(source.name)
    packages.add([*reported, *conda.of_pip, *(mention for own in lists for mention in own)])
    is_only_commands = not (packages.found or lone or conda.others)
    # Beside a report, one line such as `vllm==0.5` is more often "it worked with" than a fact.
    packages.add([*lone, *script.mentions], may_be_overruled=bool(pip_rows))
    # collect_env may list another conda environment than the one that ran, so pip's rows win.
    packages.add(conda.others, may_be_overruled=True)
    packages.pass_over(conda.passed_over)
    for rivals in (pip_rows, lists):
        _refuse_two_environments(rivals, source.name)
    for number, (own, line) in enumerate(zip(texts, lines, strict=True), start=1):
        if line.kind in (Kind.TALK, Kind.SURE):
            marked = {mention.name for mention in line.mentions if mention.pin.marker}
            packages.pass_over(m for m in pins_in_talk(own, number) if m.name not in marked)
    if "requirements" in Path(source.name).name.lower():  # where nobody would expect talk
        talk = [number for number, line in enumerate(lines, start=1) if line.kind is Kind.TALK]
        script.remarks += [f"line {number}, which is no requirement" for number in talk]
    has_header = any(line.kind is Kind.HEADER for line in lines)
    return Pasted(
        is_listing=bool(reported or has_header or conda.is_listing),
        packages=list(packages.found.values()),
        of_conda=conda.builds,
        passed_over=packages.passed_over,
        indexes=[*conda.indexes, *script.indexes, *(i for line in lines for i in line.indexes)],
        constraints=[
            *conda.constraints,
            *script.constraints,
            *(each for line in lines for each in line.constraints),
        ],
        installs=script.installs if is_only_commands and script.is_a_sequence else (),
        server=script.server,
        remarks=script.remarks,
        settings=conda.settings | reports.settings(),
        gpus=reports.gpus(),
    )


def _plain_lines(text: str) -> list[str]:
    """Without what Markdown adds. Each line keeps its number."""
    text = re.sub(r"\\(?=[\[\]_])|\*\*|```\w*", "", text).replace("`", " ")
    lines = []
    for line in text.splitlines():
        if line.lstrip("> ").startswith("|"):  # a row of a table
            line = line.replace("|", " ")
        lines.append(line.lstrip("> \t").rstrip())
    return continued(lines)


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
            hashes = first.hashes | second.hashes
            return replace(decisive, pin=pin, unread=first.unread or second.unread, hashes=hashes)
        first, second = sorted((first, second), key=lambda mention: (mention.file, mention.line))
        places = f"lines {first.line} and {second.line}"
        if first.file != second.file:
            places = f"{first.place} and {second.place}"
        message = f"{first.name} is listed as {first} and as {second}, on {places}."
        raise BadInput(message, _ONE_ENVIRONMENT, f"{second.file or self._source}:{second.line}")
