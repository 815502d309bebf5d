"""A server's flags, as a list of words that can be read and changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Self

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}


def flag_of(word: str) -> str:
    """A server takes underscores for dashes."""
    name = word.partition("=")[0].replace("_", "-")
    return _SHORT.get(name, name)


def is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()


@dataclass(frozen=True)
class Flags:
    words: tuple[str, ...] = ()

    def _options(self) -> Iterator[list[str]]:
        """Each flag with its values."""
        for at, word in enumerate(self.words):
            if at == 0 or is_flag(word):
                values = itertools.takewhile(lambda each: not is_flag(each), self.words[at + 1 :])
                yield [word, *values]

    def get(self, flag: str) -> str | None:
        """The last that is given, as a server takes it. A switch gives an empty text."""
        value = None
        for first, *rest in self._options():
            if flag_of(first) == flag:
                value = first.partition("=")[2] or next(iter(rest), "")
        return value

    def without(self, *flags: str) -> Self:
        kept = (option for option in self._options() if flag_of(option[0]) not in flags)
        return type(self)(tuple(itertools.chain(*kept)))

    def setting(self, flag: str, value: object) -> Self:
        return type(self)((*self.without(flag).words, flag, str(value)))

    def only(self, *flags: str) -> Self:
        kept = (option for option in self._options() if flag_of(option[0]) in flags)
        return type(self)(tuple(itertools.chain(*kept)))
