"""What the last stage of a Dockerfile installs and starts. Nothing is built."""

import contextlib
import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from smokehouse.adhoc.pasted.mention import Install, Mention, exactly
from smokehouse.adhoc.pasted.shell import Script, expanded
from smokehouse.adhoc.pasted.source import Source
from smokehouse.engines.vllm.serve_arguments import OFFICIAL_IMAGE
from smokehouse.matrix.pins import Pin

_FROM = re.compile(r"(?im)^ *FROM +(?:--\S+ +)*([^\s]+)(?: +AS +(\S+))? *$")
_HEREDOC = re.compile(r"""(?<!<)<<-?["']?(\w+)["']?""")
# Images that bring no Python package but pip and its like.
_BARE_BASE = re.compile(
    r"(.*/)?(scratch|python[\w-]*|ubuntu|debian|cuda(-dl-base)?|uv|ubi\d*(-\w+)?|rockylinux|almalinux"
    r"|amazonlinux|fedora|wolfi-base)([:@].*)?"
)
_HAS_PACKAGES = re.compile(r"venv|(site|dist)-packages|conda|\.local\b|^/(usr(/local)?|install)/?$")


class Instruction(NamedTuple):
    line: int
    keyword: str
    text: str


@dataclass
class Stage:
    line: int
    base: str
    name: str
    instructions: list[Instruction] = field(default_factory=list)


def is_a_dockerfile(text: str) -> bool:
    has_a_step = re.search(r"(?im)^ *(RUN|CMD|ENTRYPOINT) ", text)
    return bool(has_a_step and _FROM.search(text))


def _instructions(text: str) -> Iterator[Instruction]:
    """Each line of a here-document of RUN is given as a RUN of its own."""
    parts: list[str] = []
    start, keyword, ending = 0, "", None
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if line == ending:
            ending = None
        elif line and not line.startswith("#"):  # Those may stand between continued lines.
            start = start if parts else number
            parts.append(line.removesuffix("\\"))
            if line.endswith("\\"):
                continue
            whole, parts = " ".join(parts), []
            if not ending:
                keyword, whole = [*whole.split(maxsplit=1), "", ""][:2]
                ending = next(iter(_HEREDOC.findall(whole)), None)
            elif keyword.upper() != "RUN":
                continue
            yield Instruction(start, keyword.upper(), whole)


def _words(text: str) -> list[str]:
    """Of the form that is a JSON list, or of the other."""
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("["):
            return list(map(str, json.loads(text)))
        return shlex.split(text)
    return text.split()


def _assignments(text: str) -> dict[str, str]:
    words = _words(text)
    if len(words) > 1 and "=" not in words[0]:  # the old form, `ENV NAME value`
        return {words[0]: " ".join(words[1:])}
    return {word.partition("=")[0]: word.partition("=")[2] for word in words if "=" in word}


class Build:
    def __init__(self, text: str, source: Source) -> None:
        self._source, self._stages = source, list[Stage]()
        self._arguments: dict[str, str] = {}  # those before the first stage
        self._copies: list[tuple[Path, str]] = []  # from the context, to a path in the image
        self._folder = "/"
        self._start: dict[str, Instruction] = {}  # its ENTRYPOINT and its CMD
        self._used: set[int] = set()
        self.script = Script(replace(source, in_context=self._in_context), is_all_code=True)
        self.python: str | None = None
        for instruction in _instructions(text):
            written = expanded(instruction.text, self._arguments)
            if found := instruction.keyword == "FROM" and _FROM.fullmatch(f"FROM {written}"):
                name = found[2] or str(len(self._stages))
                self._stages.append(Stage(instruction.line, found[1], name.lower()))
            elif self._stages:
                self._stages[-1].instructions.append(instruction)
            elif instruction.keyword == "ARG":
                self._arguments |= _assignments(written)
        if not self._stages:
            raise source.refuse(0, "its FROM cannot be read.", "write it as `FROM image`.")
        self._build(self._stages[-1])
        self._read_start()
        unused = (stage for stage in self._stages if stage.line not in self._used)
        self.script.remarks += [f"the stage on line {stage.line}" for stage in unused]

    def _earlier(self, name: str, line: int) -> Stage | None:
        earlier = [stage for stage in self._stages if stage.line < line]
        named = (s for n, s in enumerate(earlier) if name.lower() in (s.name, str(n)))
        return next(named, None)

    def _build(self, stage: Stage) -> None:
        if stage.line in self._used:
            return
        self._used.add(stage.line)
        if parent := self._earlier(stage.base, stage.line):
            self._build(parent)
        else:
            self._begin_with(stage.base, stage.line)
        for instruction in stage.instructions:
            self._follow(instruction)

    def _begin_with(self, image: str, line: int) -> None:
        self._folder = "/"
        if found := re.search(r"python[:-]?(3\.\d+)", image):
            self.python = found[1]
        if official := OFFICIAL_IMAGE.fullmatch(image):
            vllm = exactly(line, "vllm", official[1])
            self.script.packages["vllm"] = [vllm]
            self.script.installs.append(Install((vllm.pin,)))
            self.script.remarks.append(f"the image {image}, which --image would read")
            self._start["ENTRYPOINT"] = Instruction(line, "ENTRYPOINT", "vllm serve")
        elif not _BARE_BASE.fullmatch(image):
            why, fix = (
                f"{image} may have packages of its own",
                "build it, and check it with --image.",
            )
            self.script.packages["the-base"] = [Mention(line, Pin("the-base"), why, fix=fix)]

    def _follow(self, instruction: Instruction) -> None:
        script, (line, keyword, written) = self.script, instruction
        options, rest = re.split(r"(?<=^)((?:--\S+\s+)*)", written, maxsplit=1)[1:]
        text = expanded(rest, script.variables | script.exported)
        if keyword == "ARG":
            inherited = {
                name: self._arguments[name] for name in _words(text) if name in self._arguments
            }
            script.variables |= inherited | _assignments(text if "=" in text else "")
        elif keyword == "ENV":
            script.exported |= _assignments(text)
        elif keyword == "WORKDIR":
            self._folder = posixpath.join(self._folder, text)
        elif keyword in ("COPY", "ADD"):
            self._copy(options, _words(text), line)
        elif keyword == "RUN":
            for mount in re.findall(r"--mount=(\S+)", options):
                self._mount(_assignments(mount.replace(",", " ")))
            script.folder = self._folder
            script.read(self._as_a_line(rest), line)
        elif keyword in ("ENTRYPOINT", "CMD"):
            self._start[keyword] = instruction._replace(text=self._as_a_line(rest))

    @staticmethod
    def _as_a_line(text: str) -> str:
        if not text.startswith('["'):
            return text
        words = _words(text)
        return words[2] if words[1:2] == ["-c"] and words[2:] else shlex.join(words)

    def _copy(self, options: str, words: list[str], line: int) -> None:
        *files, place = words or [""]
        if found := re.search(r"--from=(\S+)", options):
            stage, folder = self._earlier(found[1], line), self._folder
            if stage and any(map(_HAS_PACKAGES.search, files)):
                self._build(stage)
            self._folder = folder
            return
        for path in (path for file in files for path in self._files_named(file)):
            is_into_a_folder = path.is_file() and (place.endswith(("/", ".")) or len(files) > 1)
            there = posixpath.join(self._folder, place, path.name if is_into_a_folder else "")
            self._copies.append((path, posixpath.normpath(there)))

    def _mount(self, mount: dict[str, str]) -> None:
        place = mount.get("target") or mount.get("dst")
        if place and mount.get("type", "bind") == "bind" and "from" not in mount:
            there = posixpath.normpath(posixpath.join(self._folder, place))
            self._copies += [(path, there) for path in self._files_named(mount.get("source", "."))]

    def _files_named(self, pattern: str) -> list[Path]:
        """The context is the Dockerfile's folder, or else the current one."""
        pattern = posixpath.normpath(pattern).lstrip("/")
        for context in (self._source.folder, Path()) if self._source.folder else ():
            if pattern in (".", ""):
                return [Path(), context]
            if "**" not in pattern and (found := sorted(context.glob(pattern))):
                return found
        return []

    def _in_context(self, written: str) -> Path | None:
        wanted = Path(posixpath.normpath(posixpath.join(self.script.folder, written)))
        for path, there in reversed(self._copies):
            if wanted in (Path(there), Path(there, path.name)) and path.is_file():
                return path
            if wanted.is_relative_to(there) and (path / wanted.relative_to(there)).exists():
                return path / wanted.relative_to(there)
        return None

    def _read_start(self) -> None:
        parts = [self._start[each] for each in ("ENTRYPOINT", "CMD") if each in self._start]
        self.script.folder = self._folder
        if "CMD" in self._start or (parts and parts[0].text != "vllm serve"):
            self.script.read(" ".join(part.text for part in parts), parts[-1].line)
