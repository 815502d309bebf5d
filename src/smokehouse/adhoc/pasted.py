"""What a bug report says of an environment, however it was pasted."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from smokehouse.errors import BadInput
from smokehouse.hardware.systems import numbers
from smokehouse.matrix.pins import Invalid, Pin, parse_requirement

MAX_BYTES = 2**20
MAX_PINS = 1000

_NAME = r"(?<![\w.\-/])([A-Za-z][\w.-]{0,99}+)"
_VERSION = r"v?(\d[\w.+!]{0,99})"
_GAP = r"[ \t]++"
_COLON = r"[ \t]*+:[ \t]*+"
_PIP_ROW = rf"\[pip3?\]{_GAP}{_NAME}(?:==|{_GAP}){_VERSION}"
_PIP_ROW_IN_CONDA = rf"{_NAME}{_GAP}{_VERSION}{_GAP}pypi_0\b"
_CONDA_ROW = rf"(?m)(?:^|\[conda\] +)(pytorch|vllm|xformers){_GAP}{_VERSION}{_GAP}(?:py3|cuda|cpu)"
_NOT_PACKAGES = ("python", "cuda", "ubuntu", "debian", "driver")
_HEADINGS = {
    "torch": rf"(?:PyTorch version|pytorch\.version){_COLON}{_VERSION}",
    "vllm": rf"vLLM Version{_COLON}{_VERSION}",
    "xformers": rf"(?m)^xFormers{_GAP}{_VERSION}[ \t]*$",
}
_SETTINGS = {
    "python": (
        rf"Python version{_COLON}(3\.\d+)",
        rf"(?m)^python{_GAP}(3\.\d+)",
        rf"build\.python_version{_COLON}(3\.\d+)",
    ),
    "glibc": (rf"Libc version{_COLON}glibc-(\d+\.\d+)", r"with-glibc(\d+\.\d+)"),
    "driver": (rf"Driver version{_COLON}(\d{{3}}(?:\.\d+)*)",),
}
_GPU = (
    r"(?m)GPU \d+: *+(.{1,60}?)(?= GPU \d+:| Nvidia driver| \(|\s*$)",
    rf"gpu\.compute_capability{_COLON}(\d+\.\d)",
)
_TABLE_ROW = rf"{_NAME}{_GAP}{_VERSION}(?:{_GAP}\d\S*)?({_GAP}/.*)?"
_REQUIREMENT = re.compile(r"[A-Za-z][\w.-]*+(\[[\w, -]*\])? *+([<>=~!]=|[<>]|@ )")


@dataclass
class Pasted:
    pins: dict[str, Pin] = field(default_factory=dict)
    elsewhere: dict[str, str] = field(default_factory=dict)  # from conda, git or a path: version
    settings: dict[str, str] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)

    def add(self, name: str, version: str) -> None:
        with suppress(InvalidVersion):
            name = canonicalize_name(name)
            if name not in self.elsewhere:
                self.pins.setdefault(name, Pin(name, f"=={Version(version.rstrip('.'))}"))


def _plain(text: str) -> str:
    """Without what terminals, Markdown and web pages add."""
    text = re.sub(r"\x1b\[[\d;]*m|\\(?=[\[\]_])", "", text).replace("\xa0", " ")
    text = re.sub(r"\\\r?\n", " ", text.removeprefix("\ufeff"))
    return "\n".join(line.lstrip("> \t").strip("`| \t") for line in text.splitlines())


def read_pasted(text: str, source: str) -> Pasted:
    if len(text) > MAX_BYTES:
        raise BadInput(f"larger than {MAX_BYTES >> 20} MiB.", "keep the environment alone.", source)
    text, pasted = _plain(text), Pasted()
    for name, version in re.findall(_PIP_ROW, text, re.I):
        _refuse_second(pasted, Pin(canonicalize_name(name), f"=={version.rstrip('.')}"), source)
        pasted.add(name, version)
    is_report = bool(pasted.pins) or bool(re.search(_HEADINGS["torch"], text, re.I))
    if not is_report:  # Around a report, a line such as `vllm==0.5` is talk.
        _read_lines(text, pasted, source)
    for name, version in re.findall(_CONDA_ROW, text, re.I):
        if (name := name.lower().replace("pytorch", "torch")) not in pasted.pins:
            pasted.elsewhere[name] = version
    for name, pattern in _HEADINGS.items():
        if found := re.search(pattern, text, re.I):
            known = pasted.pins.get(name)
            if known and known.version == found[1].partition("+")[0]:
                del pasted.pins[name]  # The heading adds the build: 2.3.0+cu121.
            pasted.add(name, found[1])
    for name, version in re.findall(_PIP_ROW_IN_CONDA, text, re.I):  # Where they differ, pip wins.
        pasted.add(name, version)
    for key, patterns in _SETTINGS.items():
        if value := next(filter(None, (re.search(p, text, re.I) for p in patterns)), None):
            pasted.settings[key] = value[1]
    pasted.gpus = list(dict.fromkeys(gpu for p in _GPU for gpu in re.findall(p, text, re.I)))
    if not (pasted.pins or pasted.elsewhere):
        fix = "give the output of `vllm collect-env`, `pip freeze`, `pip list` or `conda list`."
        raise BadInput("no package and version was found.", fix, source)
    if len(pasted.pins) > MAX_PINS:
        raise BadInput(f"more than {MAX_PINS} packages.", "keep one environment.", source)
    return pasted


def _read_lines(text: str, pasted: Pasted, source: str) -> None:
    """pip freeze, requirements.txt and pip list."""
    lines = text.splitlines()
    if len(lines) == 1 and text.count("==") > 1:
        lines = text.split()
    has_header = bool(re.search(r"(?mi)^Package +Version", text))
    rows = [found for line in lines if (found := re.fullmatch(_TABLE_ROW, line))]
    # With no header, `Ubuntu 22.04` or `CUDA 12.1` could be talk.
    is_table = has_header or (
        len(rows) >= 2 and any(r[1].lower() in ("vllm", "torch") for r in rows)
    )
    for number, whole in enumerate(lines, start=1):
        line = re.split(r"\s#|\s--hash", whole, maxsplit=1)[0].strip()
        where = f"{source}:{number}"
        if re.match(r"(-r|--requirement)[ =]", line):
            raise BadInput("another file is included here.", "join the files into one.", where)
        if editable := re.match(r"(?:-e |git\+).*#egg=([\w.-]+)", line):
            pasted.elsewhere[canonicalize_name(editable[1])] = ""
        elif _REQUIREMENT.match(line) or re.fullmatch(
            r"(?i)vllm|torch|xformers|flashinfer-python", line
        ):
            _add_requirement(line, pasted, where)
        elif (
            is_table
            and (row := re.fullmatch(_TABLE_ROW, line))
            and row[1].lower() not in _NOT_PACKAGES
        ):
            if row[3]:  # installed from a folder
                pasted.elsewhere[canonicalize_name(row[1])] = row[2]
            pasted.add(row[1], row[2])


def _add_requirement(line: str, pasted: Pasted, where: str) -> None:
    try:
        pin = parse_requirement(line, Path())
    except Invalid:
        pin = None
    if " @ " in line and not (pin and (pin.url or (pin.path and pin.path.is_file()))):
        name = canonicalize_name(re.split(r"[ \[]", line)[0])
        pasted.elsewhere[name] = (pin.version if pin else None) or ""
    elif pin and pin.marker:  # One name may have a line for each platform or Python.
        pasted.pins[str(pin)] = pin
    elif pin:
        _refuse_second(pasted, pin, where)
        pasted.pins.setdefault(pin.name, pin)


def _refuse_second(pasted: Pasted, pin: Pin, where: str) -> None:
    earlier = pasted.pins.get(pin.name)
    if (
        earlier
        and earlier.version
        and pin.version
        and numbers(earlier.version) != numbers(pin.version)
    ):
        message = f"{pin.name} is listed as {earlier.version} and as {pin.version}."
        raise BadInput(message, "keep one environment.", where)
