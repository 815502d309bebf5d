"""The facts of one wheel, as they are cached."""

import marshal
from typing import Literal, NamedTuple, Self

from pydantic import Field

from smokehouse.stored import Frozen


class Damaged(Exception):
    """The bytes are not what their format says, or are past our limits."""


class BuildInfoPattern(NamedTuple):
    """A fact that is the first group of the first match in a file. Both are patterns."""

    name: str
    file: str
    pattern: str


class Reading(NamedTuple):
    """What is read of one package beyond what is read of any."""

    op_calls: bool = False  # whether each of its modules is searched for torch ops and a label
    patterns: tuple[BuildInfoPattern, ...] = ()
    label: str = ""  # a pattern
    isa_of: tuple[str, ...] = ()  # the extension modules whose instruction set is told
    plugin_groups: tuple[str, ...] = ()  # how the groups of entry points begin that are loaded
    processor: str = "x86_64"  # the one that its libraries must be built for


class Code(NamedTuple):
    """One build of a CUDA source file."""

    architecture: int
    suffix: Literal["", "a", "f"]
    ptx: int  # the PTX ISA version, 87 for 8.7; 0 for machine code


class Units(NamedTuple):
    """The source files that were all built the same ways."""

    codes: tuple[Code, ...]
    number: int

    @property
    def breadth(self) -> int:
        return len({code.architecture for code in self.codes})


class Library(Frozen):
    path: str
    soname: str = ""
    needed: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()  # of other libraries' symbols, such as GLIBC_2.34
    # Each symbol that is not glibc's, with the library that its version names, or "".
    imports: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    exports: str = ""  # one a line: there are many, and few libraries are ever asked for theirs
    units: tuple[Units, ...] = ()
    defect: str = ""  # why no loader would take it, such as "is empty"
    avx512_moves: int = 0  # counted only where the reading asks for it
    # One a line: the names among its strings, if it registers torch ops. `name(` begins a schema.
    words: str = ""

    @property
    def file(self) -> str:
        return self.path.rpartition("/")[2]


When = Literal["load", "later"]  # at import, or in a function


class Module(Frozen):
    label: str = ""  # what the reading's `label` found in it
    ops: dict[str, When] = {}  # noqa: RUF012 - pydantic copies it


class Facts(Frozen):
    verified: bool  # whether the wheel's sha256 was checked; a range request cannot
    requires: tuple[str, ...]
    files: dict[str, int]  # where it is installed: CRC-32
    libraries: tuple[Library, ...]
    modules: dict[str, Module]  # if the reading asks for op calls
    build_info: dict[str, str]
    plugins: tuple[str, ...] = ()  # its entry points in those groups, as module:name
    # Its Python by path, still deflated: an audit opens a fifth of the files.
    python: dict[str, bytes] = Field(default_factory=dict, exclude=True, repr=False)

    def to_bytes(self) -> bytes:
        return marshal.dumps((self.model_dump_json(exclude_defaults=True), self.python))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            text, python = marshal.loads(data)
            return cls.model_validate_json(text).model_copy(update={"python": python})
        except (EOFError, TypeError, ValueError):
            raise Damaged("not an entry of the cache") from None
