"""The facts of one wheel, as they are cached."""

from typing import Literal, NamedTuple

from smokehouse.stored import Frozen


class Damaged(Exception):
    """The bytes are not what their format says, or are past our limits."""


class Stamp(NamedTuple):
    """A fact that is the first group of the first match in a file. Both are patterns."""

    name: str
    file: str
    pattern: str


class Reading(NamedTuple):
    """What is read of one package beyond its libraries. Reading all Python would slow an audit."""

    python: Literal["none", "definitions", "uses"] = "none"
    stamps: tuple[Stamp, ...] = ()
    label: str = ""  # a pattern that is looked for in each module whose uses are read
    isa_of: tuple[str, ...] = ()  # the extension modules whose instruction set is told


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
    words: str = ""  # one a line: the names among its strings, if it registers torch ops

    @property
    def file(self) -> str:
        return self.path.rpartition("/")[2]


When = Literal["load", "try", "later"]  # at import; at import, under `try`; in a function or branch


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]
    when: When


class Module(Frozen):
    names: str = ""  # one a line, and more than it really defines
    is_dynamic: bool = False  # it may give names that its text does not show
    label: str = ""  # what the reading's `label` found in it
    imports: tuple[Import, ...] = ()
    ops: dict[str, When] = {}  # noqa: RUF012 - pydantic copies it


class Facts(Frozen):
    verified: bool  # whether the wheel's sha256 was checked; a range request cannot
    requires: tuple[str, ...]
    files: dict[str, int]  # where it is installed: CRC-32
    libraries: tuple[Library, ...]
    modules: dict[str, Module]
    stamps: dict[str, str]
