"""The reports that people paste: collect_env, SGLang's check_env, xformers.info and pip show."""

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
    "nvcc": (rf"CUDA runtime version{_COLON}(\d\d\.\d)",),  # collect_env asks nvcc for that.
    "arch": (rf"(?:Architecture{_COLON}|OS: .{{1,60}}?\(|Linux-\S{{1,80}}-)(aarch64|x86_64)",),
    "driver": (rf"Driver version{_COLON}(\d{{3}}(?:\.\d+)*)",),
}
_GPUS = (
    r"(?m)GPU [\d,]+: *+(.{1,60}?)(?= GPU [\d,]+[: ]| Nvidia driver| \(|\s*$)",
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
