"""The records that the host and the probes exchange. This runs on the stack's Python too.

A plan travels as a pickle. Observations come back as lines of JSON, which the host validates.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from smokehouse.virtual_gpu.description import Card
from smokehouse.virtual_gpu.log import Log

MARKER = "smokehouse-probe: "  # before each observation
STAGE = "smokehouse-stage: "  # before each word of a probe that is still running
HEADER = "smokehouse-job: "  # before a Job's first line
PLAN_FILE = "plan.pickle"
SHIPPED_FILES = "@PROBES@"  # in a server's argument, the folder that the probes were copied to
JUDGE_WHEELS = ".judge"  # after a model's folder, the one with a later Transformers for it
SEQUEL = "'s numbers"  # after a probe's name, that of its sequel
USUAL_PAGE = 16  # tokens, in the smallest page that a server's cache takes by itself
LONGEST = 8  # deadlines, after which even a probe that makes progress is given up
Rung = Literal["audit", "import", "compile", "launch", "forward"]
Ending = Literal["finished", "cannot-tell", "mismatch", "died", "hung", "too-long", "lost"]


@dataclass(frozen=True)
class Device:
    name: str
    driver: str | None = None
    cuda: str | None = None


@dataclass(frozen=True)
class Learned:
    """What one probe finds out about a target, for the later ones and for the result."""

    backend: str | None = None  # the default one
    is_selected: bool = False  # whether the server named that backend, or the audit guessed it
    also_uses: tuple[str, ...] = ()
    flash_attention: int | None = None
    has_compilers: bool = False
    hardware: Device | None = None
    visible_cards: tuple[str, ...] = ()
    virtual_card: Device | None = None
    uses_compat: bool = False
    cpu_library: str | None = None
    answers: Mapping[str, str] = field(default_factory=dict)  # to the card's test program


@dataclass(frozen=True)
class Known(Learned):
    """All that is known of one target: from the plan, and from the probes so far."""

    target: str = ""
    capability: int = 0  # 0 for a CPU
    product: str | None = None  # a card of this target, to name in messages
    cuda: str | None = None
    dtypes: tuple[str, ...] = ()
    shared_memory: int = 0
    promised: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    fallback: dict[str, Any] | None = None  # These two rules are as in the image's start.json.
    compat: dict[str, Any] | None = None
    oldest_driver: str | None = None
    oldest_cuda: int = 0
    card: Card | None = None
    on_host: bool = False  # in an environment of this machine, and in no container
    has_toolkit: bool = False
    borrows_toolkit: bool = False
    why_no_gpu: str | None = None
    on_virtual_card: bool = False
    compiles_whole: bool = False  # Otherwise see virtual_gpu/lazy and references/rehearsals.py.
    has_a_spare_core: bool = False  # and the memory for another server
    cuts_warm_up: bool = True  # See virtual_gpu/log.py.
    page_size: int = USUAL_PAGE  # For a sequel: the tokens in a page of the model's cache.

    def after(self, learned: Learned) -> Known:
        return replace(self, **{name: value for name, value in vars(learned).items() if value})


@dataclass(frozen=True)
class Locked:
    """What must be installed. The mappings are by package."""

    python: str
    versions: Mapping[str, str]
    hashes: Mapping[str, str]
    patches: Mapping[str, Mapping[str, str]]
    source: Mapping[str, object] | None  # as the lock's file has it
    conda: tuple[str, ...]
    lock_file: str | None  # the image's own copy


@dataclass(frozen=True)
class AssumedSystem:
    glibc: str | None
    glibcxx: str | None
    libraries: tuple[str, ...]


@dataclass(frozen=True)
class TinyModel:
    kind: str
    dtype: str
    backend: str | None  # None for the default


@dataclass(frozen=True)
class UserModel:
    folder: str  # where the probes find it
    source: str = ""  # as the user named it
    needs_weights: bool = False
    gpus: int = 1
    prompt: str = ""
    expected: str = ""
    hint: str = ""  # how to bring it there


class Request(NamedTuple):
    """One of the user's own."""

    line: int  # of its file
    path: str
    body: str  # as JSON


@dataclass(frozen=True)
class Serving:
    entrypoint: tuple[str, ...]  # empty for the server's own command
    model: UserModel | None = None  # None for the built-in one
    arguments: tuple[str, ...] = ()
    api_key: str | None = None
    loading: tuple[str, ...] = ()  # the arguments about weights, for a run that has them
    load_format: str | None = None
    backend: str | None = None  # a forced one
    memory_is_assumed: bool = False  # The user has not said which card of the target it is.
    uid: int | None = None  # that a container must run as
    requests: tuple[Request, ...] = ()


class PageHints(NamedTuple):
    """Patterns for the tokens in a page of a server's cache."""

    default: Mapping[str, str]  # by the installed file that has it
    logged: str


@dataclass(frozen=True)
class Probe:
    rung: Rung
    name: str
    function: str  # as module:name. It takes a `Known`, and `expect` if there is one.
    revision: int = 1
    expect: Locked | AssumedSystem | TinyModel | Serving | bool | None = None
    deadline: float = 900  # seconds without progress
    longest: float | None = None  # seconds in all, if that is not LONGEST deadlines
    target: str | None = None  # None for each
    needs: Literal["has_compilers", "hardware", "virtual_card"] | None = None
    backends: tuple[str, ...] = ()  # It runs only if one of these is in use.
    gpus: int = 1
    must_launch: bool = False
    provokes_refusals: bool = False
    preload: tuple[str, ...] = ()  # modules that a parent may import once for several probes
    attached: Mapping[str, str] = field(default_factory=dict)  # the host's files, by their names
    log_bytes: int = 2**20  # Of a longer log, the end is kept.
    stages: Mapping[str, str] | None = None  # by patterns in its log; None if nobody watches
    sequel: Probe | None = None  # It follows if this one finishes, and belongs to the same check.
    page_hints: PageHints | None = None  # with which the sequel can start early
    may_overlap: bool = False  # with such a neighbour in the plan. Neither learns anything.

    def is_wanted(self, known: Known) -> bool:
        """Which backend is the default is known only once the server's selector has been asked."""
        if self.target not in (None, known.target):
            return False
        if self.needs and not getattr(known, self.needs):
            return False
        if self.rung == "launch" and known.hardware:  # A real card stands in for it.
            return False
        used = {known.backend, *known.promised, *known.also_uses}
        if self.backends and not used.intersection(self.backends):
            return False
        forced = self.expect.backend if isinstance(self.expect, TinyModel) else None
        return not forced or forced != known.backend


@dataclass(frozen=True)
class Isolation:
    uid: int
    hidden: tuple[str, ...]
    read_only: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    probes: tuple[Probe, ...]
    targets: Mapping[str, Known]
    variables: Mapping[str, str] = field(default_factory=dict)
    isolation: Isolation | None = None
    compile_jobs: int = 2
    header: str | None = None  # a Job's
    ends_at: float | None = None  # by the clock. Probes that have not answered by then are lost.
    # By target and name, what an interrupted run has observed already.
    answered: Mapping[tuple[str, str], Observation] = field(default_factory=dict)

    def part(self, *rungs: Rung) -> Plan:
        return replace(self, probes=tuple(each for each in self.probes if each.rung in rungs))

    @property
    def longest_run(self) -> float:
        seconds = 60.0
        for probe in self.probes:
            runs = (1 if probe.target else len(self.targets)) * (2 if probe.sequel else 1)
            seconds += runs * (LONGEST * probe.deadline + 5)
        return seconds


class Stage(NamedTuple):
    """What a running probe is doing, for people."""

    target: str
    name: str
    words: str
    log: str = ""  # its lines since the last such record


class Frame(NamedTuple):
    file: str  # as in its wheel, if it is in one
    line: int
    function: str
    is_installed: bool


@dataclass(frozen=True)
class Raised:
    """An exception, as its root cause."""

    kind: str
    text: str
    frames: tuple[Frame, ...] = ()  # of it and of what wraps it, the innermost last
    code: str = ""  # the statement of the innermost frame that is installed
    module: str | None = None  # that an import did not find
    # These two are of every exception in its chain, and the kinds include their base classes.
    kinds: tuple[str, ...] = ()
    errnos: tuple[int, ...] = ()


@dataclass(frozen=True)
class Startup:
    """What a server says of itself as it starts. Its memory figures are those of one card."""

    backend: str | None = None  # in the server's spelling
    dtype: str | None = None
    weights: int | None = None  # in bytes
    cache: int | None = None  # the bytes that are left for the KV cache; below 0 if it lacks some
    tokens: int | None = None  # the longest context that this cache holds
    context: int | None = None  # the longest that the server takes
    step: int | None = None  # the most tokens that it takes at once
    tasks: str | None = None
    page_size: int | None = None
    takes_all: bool = False  # whether the cache grows into all that is free


@dataclass(frozen=True)
class Comparison:
    """With the float64 reference."""

    error: float | None  # the largest; None for NaNs, or numbers missing
    allowed: float

    @property
    def is_right(self) -> bool:
        return self.error is not None and self.error <= self.allowed


@dataclass(frozen=True)
class Account:
    """What a probe itself says. The text is for people, and decides nothing."""

    text: str = ""
    learned: Learned = field(default_factory=Learned)
    fix: str | None = None
    limit: str | None = None  # what the cell cannot do, and was not promised
    backend: str | None = None  # the one that really ran
    loads_backend: str | None = None  # one that was only loaded
    startup: Startup | None = None
    exit_status: int | None = None  # of the server, or of the probe if it died
    http_status: int | None = None
    comparison: Comparison | None = None
    why_unchecked: str | None = None  # if numbers were to be compared
    rests_on_numbers: bool = False  # It failed on an answer that takes right ones.
    is_weightless: bool = False
    lacks_processor: bool = False  # The model takes pictures or sound, and came without its own.
    declines_soft_cap: bool = False  # The kernel works, and raises that error when given a cap.


@dataclass(frozen=True)
class Machine:
    """The machine as a probe left it."""

    is_disk_full: bool = False
    oom_kills: int = 0  # while the probe ran
    cpu_target: str | None = None
    lacks: tuple[str, ...] = ()  # of gcc, g++, Python.h and nvcc
    why_not_isolated: str | None = None
    is_emulated: bool = False  # The host adds this.


@dataclass(frozen=True)
class Observation:
    name: str
    ending: Ending
    account: Account = field(default_factory=Account)
    targets: tuple[str, ...] = ()  # those that it holds for
    activity: str = ""  # its last step
    stack: str = ""  # where it hung
    deadline: float | None = None  # that it hung for
    errors: tuple[Raised, ...] = ()  # the likeliest cause first
    plugin_errors: tuple[Raised, ...] = ()
    signals: tuple[int, ...] = ()  # that ended its processes, and that none of them sent
    machine: Machine = field(default_factory=Machine)
    card: Log | None = None
    wheels: Mapping[str, str] = field(default_factory=dict)  # of the libraries in the card's log
    seconds: float | None = None
    log: str | None = None
    revision: int | None = None
    model_checksum: str | None = None
    sequel: Observation | None = None
    # These two are of a sequel.
    has_own_weights: bool = False  # Or else the model was cut down, and its weights are ours.
    counts: bool = False  # It came so far that a failure cannot follow from how it was set up.
