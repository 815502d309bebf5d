"""The arguments of `vllm serve`, as far as a run must read or change them."""

import itertools
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from smokehouse.errors import BadInput

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}
TENSOR_PARALLEL = _SHORT["-tp"]
SECRETS = ("--api-key", "--hf-token")
# A run has its own address, and no weights to fetch or to read.
OURS = (
    *("--host", "--port", "--uds", "--root-path", "--served-model-name"),
    *("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs"),
    *("--load-format", "--model-loader-extra-config", "--download-dir", "--revision"),
)


def _flag_of(word: str) -> str:
    """vLLM takes underscores for dashes."""
    name = word.partition("=")[0].replace("_", "-")
    return _SHORT.get(name, name)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()


@dataclass(frozen=True)
class ServeArguments:
    words: tuple[str, ...] = ()

    def __str__(self) -> str:
        return shlex.join(self.words)

    def _options(self) -> Iterator[list[str]]:
        """Each flag with its values."""
        for at, word in enumerate(self.words):
            if at == 0 or _is_flag(word):
                values = itertools.takewhile(lambda each: not _is_flag(each), self.words[at + 1 :])
                yield [word, *values]

    def get(self, flag: str) -> str | None:
        """The last that is given, as vLLM takes it. A switch gives an empty text."""
        value = None
        for first, *rest in self._options():
            if _flag_of(first) == flag:
                value = first.partition("=")[2] or next(iter(rest), "")
        return value

    def without(self, *flags: str) -> "ServeArguments":
        kept = (option for option in self._options() if _flag_of(option[0]) not in flags)
        return ServeArguments(tuple(itertools.chain(*kept)))

    def setting(self, flag: str, value: object) -> "ServeArguments":
        return ServeArguments((*self.without(flag).words, flag, str(value)))

    def size(self, flag: str) -> int:
        written = self.get(flag)
        if written is not None and not (written.isdecimal() and int(written)):
            raise BadInput(f"{flag} is `{written}`.", "make it a whole number above 0.")
        return int(written or 1)

    @property
    def cards(self) -> int:
        """How many the server would use."""
        return math.prod(self.size(_SHORT[each]) for each in ("-tp", "-pp", "-dp"))


def parse_serve_arguments(text: str) -> ServeArguments:
    """As a shell would, with lines that a backslash continues."""
    try:
        words = shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(f"--serve-args cannot be split: {error}.", "check its quotes.") from None
    arguments = ServeArguments(tuple(words))
    if (words and not _is_flag(words[0])) or arguments.get("--model") is not None:
        fix = "give only the flags that follow the model, and name the model with --model."
        raise BadInput(f"--serve-args begins with `{words[0]}`, or names a model.", fix)
    return arguments
