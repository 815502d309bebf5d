"""The errors in a server's output, which mixes the lines of several processes."""

from __future__ import annotations

import re

from smokehouse.probes.outcome import Raised

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LINE = re.compile(
    r"(?:\((?P<process>[^()]+ pid=\d+)\) ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.]+ (?P<logger>\S+\]) ?)?"
    r"(?:\[rank\d+\]: ?)?(?P<text>.*)"
)
_GROUP_MARGIN = re.compile(r"^\s*[|+] ")  # of an ExceptionGroup's tracebacks
_FRAME = re.compile(r'\s+File "(.*)", line (\d+)')
_EXCEPTION = re.compile(r"(?:\w+\.)*([A-Z]\w*(?:Error|Exception|Resources)|Exception)(?:: (.*)|$)")
_OWN_COMPLAINT = re.compile(r"(smokehouse|vllm[\w ]*: error): (.*)")  # the entrypoint, argparse
_NEW_RECORD = re.compile(r"(INFO|WARNING|ERROR):|Process \S+:$|\[[WE]\d+ |.*Warning: |\+-")
_CAUSED = "The above exception was the direct cause"
_HANDLING = "During handling of the above exception"
# These say only that another process has failed.
_ECHO = re.compile(
    r"Engine core initialization failed|WorkerProc initialization failed|EngineDeadError"
    r"|Engine process failed to start|Worker failed with error|RuntimeError: cancelled"
)
_AFTERMATH = re.compile(r"Dumping |Traceback|.*(failed to start|fatal error|hit an exception)")
_LONGEST_MESSAGE = 200  # lines


class _Stream:
    """What one logger of one process writes, or what the process prints."""

    def __init__(self, process: str) -> None:
        self.process = process
        self.errors: list[Raised] = []
        self._place, self._code = "", ""
        self._in_group = False
        self._in_traceback = self._in_message = self._follows_its_cause = False

    def read(self, text: str) -> None:
        self._in_group |= "Exception Group Traceback" in text
        text = _GROUP_MARGIN.sub("", text) if self._in_group else text
        if text.endswith("Traceback (most recent call last):"):
            self._in_traceback, self._in_message = True, False
        elif text.startswith((_CAUSED, _HANDLING)):
            self._chain(text.startswith(_CAUSED))
        elif self._in_traceback and text.startswith(" "):
            self._read_frame(text)
        elif self._in_message and not self._ends_message(text):
            last = self.errors[-1]
            self.errors[-1] = last._replace(text=f"{last.text}\n{text}")
        elif found := _EXCEPTION.match(text) or _OWN_COMPLAINT.match(text):
            self._begin(found[1], found[2] or "")
        elif self._in_traceback and text:
            kind, _, message = text.partition(": ")
            self._begin(kind.rpartition(".")[2], message)
        else:
            self._in_message = False

    def _ends_message(self, text: str) -> bool:
        is_long = self.errors[-1].text.count("\n") >= _LONGEST_MESSAGE
        return is_long or bool(_NEW_RECORD.match(text))

    def _chain(self, is_cause: bool) -> None:
        """As `root_cause` does: an error that was being handled is seldom the cause."""
        self._in_message = False
        if not self.errors:
            return
        of_loading = self.errors[-1].kind in ("ImportError", "ModuleNotFoundError", "OSError")
        says_nothing = self.errors[-1].kind == "CalledProcessError"  # Its wrapper has the output.
        self._follows_its_cause = (is_cause or of_loading) and not says_nothing
        if not self._follows_its_cause:
            self.errors.pop()

    def _read_frame(self, text: str) -> None:
        if frame := _FRAME.match(text):
            is_installed = re.search(r"(?:site|dist)-packages/(.*)", frame[1])
            if is_installed:
                self._place = f"{is_installed[1]}:{frame[2]}"
            self._code = "" if is_installed else self._code or " "
        elif not self._code:
            self._code = text.strip()

    def _begin(self, kind: str, message: str) -> None:
        if not self._follows_its_cause:
            code, is_engine = self._code.strip(), _is_engine(self.process)
            self.errors.append(Raised(kind, message, self._place, code, is_engine))
        self._in_message = not self._follows_its_cause
        self._in_traceback = self._follows_its_cause = False
        self._place = self._code = ""

    def interrupt(self) -> None:
        self._in_message = False


class ServerLog:
    def __init__(self) -> None:
        self.lines: list[str] = []  # without colours and prefixes
        self.complaints: list[str] = []  # what vLLM logged as an error, outside any traceback
        self._streams: dict[tuple[str, str], _Stream] = {}

    def read(self, line: str) -> None:
        parts = _LINE.match(_COLOUR.sub("", line))
        assert parts
        process, level, text = parts["process"] or "", parts["level"], parts["text"].rstrip()
        self.lines.append(text)
        if level and (printed := self._streams.get((process, ""))):
            printed.interrupt()
        if level in (None, "ERROR", "CRITICAL"):
            key = (process, parts["logger"] or "")
            if level and key not in self._streams:
                self.complaints += telling([text])
            self._streams.setdefault(key, _Stream(process)).read(text)

    def forget_errors(self) -> None:
        """Those that the server has outlived are no cause of what comes next."""
        self._streams, self.complaints = {}, []

    def errors(self) -> list[Raised]:
        """Each once. The likeliest cause is first: the API server only reports the engine's end."""
        streams = sorted(self._streams.values(), key=lambda each: not _is_engine(each.process))
        found: dict[tuple[str, str], Raised] = {}
        for stream in streams:
            for error in stream.errors:
                found.setdefault((error.kind, error.text.partition("\n")[0]), error)
        own = [each for each in found.values() if not _ECHO.search(f"{each.kind}: {each.text}")]
        return own or list(found.values())


def telling(complaints: list[str]) -> list[str]:
    """Without those that only announce a crash, or describe the engine's state after it."""
    return [text for text in complaints if not _AFTERMATH.match(text)]


def _is_engine(process: str) -> bool:
    return process.startswith(("EngineCore", "Worker", "VllmWorker"))
