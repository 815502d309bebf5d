"""The reports that tools print: collect_env of torch or vLLM, xformers.info and pip show.

They are searched as a whole, since a bug tracker may have joined their lines into one.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from smokehouse.adhoc.pasted.mention import NOT_FROM_AN_INDEX, Mention, exactly
from smokehouse.errors import BadInput

_NAME = r"([A-Za-z][\w.-]{0,99}+)"
_VERSION = r"v?(\d[\w.+!]{0,99})"
_GAP = r"[ \t]++"
_COLON = r"[ \t]*+:[ \t]*+"

CONDA_BUILD = (
    r"(?:py\d|cuda\d|cpu_)\w*[\w.]*|[a-z0-9]*_\d+\b"  # as in py3.10_cuda12.1_0 or h7f8727e_0
)

_START = rf"PyTorch version{_COLON}"
_PIP_ROW = rf"\[pip3?\]{_GAP}{_NAME}(?:==|{_GAP})v?([^\s`]{{1,100}})"
_PIP_SHOW = (
    rf"(?m)^Name: {_NAME}\nVersion: {_VERSION}((?:\n(?!Name:)[A-Z][\w -]{{1,30}}:.*){{0,15}})"
)
_HEADINGS = {
    "torch": rf"(?:{_START}|pytorch\.version{_COLON}){_VERSION}",
    "vllm": rf"vLLM Version{_COLON}v?(\d[\w.+!]{{0,99}}|dev\b)",
}
# For each setting, the first pattern that is found counts.
_SETTINGS = {
    "python": (
        rf"Python version{_COLON}(3\.\d+)",
        rf"(?m)^(?:- )?python(?:{_GAP}|==?)(3\.\d+)",
        rf"build\.python_version{_COLON}(3\.\d+)",
    ),
    "glibc": (rf"Libc version{_COLON}glibc-(\d+\.\d+)", r"with-glibc(\d+\.\d+)"),
    "driver": (rf"Driver version{_COLON}(\d{{3}}(?:\.\d+)*)",),
}
_GPUS = (
    r"(?m)GPU \d+: *+(.{1,60}?)(?= GPU \d+:| Nvidia driver| \(|\s*$)",
    rf"gpu\.compute_capability{_COLON}(\d+\.\d)",
)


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

    def conda_rows(self) -> Iterator[tuple[Mention, bool]]:
        """With whether pip installed it. `conda list` has the same rows, without the prefix."""
        row = rf"(?m)(?:^|\[conda\]{_GAP}){_NAME}{_GAP}{_VERSION}{_GAP}({CONDA_BUILD})"
        for line, found in self._find(row):
            yield exactly(line, found[1], found[2]), found[3] == "pypi_0"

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
