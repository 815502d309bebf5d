"""The result of smoking one cell."""

import re
from collections.abc import Container, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, get_args

from pydantic import AwareDatetime, Field

from smokehouse.hardware.targets import Target
from smokehouse.matrix.stack import Stack
from smokehouse.results import now, results_folder, unique_name
from smokehouse.results.signatures import is_trusted, sign_result
from smokehouse.run.protocol import Rung as Rung
from smokehouse.stored import Frozen, Stored

Outcome = Literal["pass", "fail", "not-run"]
Runner = Literal["container", "venv"]
RUNGS: tuple[Rung, ...] = get_args(Rung)
ON_VIRTUAL_CARD = "launch-"  # before the name of a forward check, it names the same on that rung
# By a glob for the checks' names. Any other check is at its first.
_REVISIONS = {
    "flash-attn-op": 2,
    "triton-kernel": 2,
    "selector": 2,
    "gemma2-*": 3,
    "serving": 3,
    "model-*": 2,
}

# The first release stored no fact that tells its unearned passes of these checks from the others.
_UNEARNED_IN_FIRST_RELEASE = {
    "flash-attn-op": r"this vLLM has no FlashAttention",
    "triton-kernel": r"this vLLM has no Triton",
    "selector": r"(?!.*with FlashAttention).*flash-attn",
}


def rungs_of(target: Target) -> tuple[Rung, ...]:
    return tuple(rung for rung in RUNGS if target.is_gpu or rung not in ("compile", "launch"))


def rungs_up_to(highest: Rung) -> tuple[Rung, ...]:
    return RUNGS[: RUNGS.index(highest) + 1]


def rungs_needed(target: Target, required: Rung, forward: Outcome) -> list[Rung]:
    """Rungs are cumulative, but real hardware stands in for the virtual card. A CPU has none."""
    if required == "launch" and (forward == "pass" or not target.is_gpu):
        required = "forward"
    needed = [rung for rung in rungs_of(target) if rung in rungs_up_to(required)]
    return [rung for rung in needed if (rung, required) != ("launch", "forward")]


def combined(outcomes: Iterable[Outcome]) -> Outcome:
    """A pass takes at least one check, and every check."""
    seen = set(outcomes)
    if "fail" in seen:
        return "fail"
    return "pass" if seen == {"pass"} else "not-run"


class ModelFiles(Frozen):
    path: str  # as the matrix wrote it
    contents: str  # a checksum of the files that the probe was given


class Numbers(Frozen):
    """What a check on a virtual card says of them, and how the card came by them."""

    outcome: Literal["right", "wrong", "unchecked"]
    error: float | None = None  # the largest; None for NaNs too
    allowed: float | None = None
    reason: str | None = None  # why they are unchecked
    executed: tuple[str, ...] = ()
    by_reference: tuple[str, ...] = ()
    only_launched: tuple[str, ...] = ()


class Memory(Frozen):
    """Of one card, in bytes, as the server reported it."""

    weights: int
    cache: int  # the KV cache
    card: int | None = None  # known of a virtual one


class Check(Frozen):
    rung: Rung
    name: str
    outcome: Outcome
    detail: str
    fix: str | None = None
    limit: str | None = None  # what the cell cannot do, and was not promised
    seconds: float | None = None
    log: str | None = None
    revision: int | None = None  # of the probe that ran; None for the first
    model: ModelFiles | None = None
    backend: str | None = None  # the one that really ran
    launches: int | None = None  # how many kernels the virtual card accepted
    kernels: tuple[str, ...] | None = None  # their names, each once
    numbers: Numbers | None = None
    memory: Memory | None = None  # with one of the stack's own models
    unfinished: bool | None = None  # It crashed or hung, perhaps by no fault of the image's.


class ImageUnderTest(Frozen):
    reference: str
    id: str  # the engine's name for the bytes that ran
    digest: str | None = None  # known when a build record or a registry has this image
    config_digest: str | None = None

    def is_one_of(self, digests: Container[str]) -> bool:
        """An image that was pushed again, or compressed again, keeps its configuration's digest."""
        return any(own and own in digests for own in (self.digest, self.config_digest, self.id))


class Hardware(Frozen):
    name: str
    driver: str | None = None
    cuda: str | None = None  # the newest that the driver runs
    library: str | None = None  # which of its CPU libraries vLLM loaded


class Cell(Stored):
    stack: str
    target: str
    runner: Runner
    in_job: bool = False
    emulated: bool | None = None  # Its image is for another processor than the machine had.
    machine: str | None = None  # the name of the host or the CI runner
    lock: str
    asked: str | None = None  # a checksum of what the matrix asked of the cell
    built_wheel: str | None = None  # the sha256 of what the lock's source gave
    image: ImageUnderTest | None = None
    wheels_verified: bool  # whether the audit read wheels whose hashes were checked
    oldest_driver: str | None = None
    backend: str | None = None  # the one that runs unasked
    also_uses: tuple[str, ...] = ()  # such as FlashInfer's sampler
    hardware: Hardware | None = None  # known where the forward rung ran
    virtual_card: Hardware | None = None  # known where the launch rung ran
    rungs: dict[Rung, Outcome]
    checks: tuple[Check, ...]
    time: AwareDatetime = Field(default_factory=now)
    lacks_signature: bool = Field(False, exclude=True)  # found when it is read, and never stored

    def failures_only(self) -> "Cell":
        failed = tuple(check for check in self.checks if check.outcome == "fail")
        return self.model_copy(update={"checks": failed})

    def reached(self, rung: Rung) -> Outcome:
        needed = rungs_needed(Target(self.target), rung, self.rungs.get("forward", "not-run"))
        return combined(self.rungs.get(each, "not-run") for each in needed)

    def outcome(self, required: Rung) -> Outcome:
        """A failure counts on any rung, and a pass on those that are required."""
        return "fail" if "fail" in self.rungs.values() else self.reached(required)


def save_cell(stack: Stack, cell: Cell) -> None:
    path = results_folder(stack) / unique_name(cell.target, cell.time)
    cell.write(path)
    sign_result(stack.sign, path)


def _read(stack: Stack, path: Path) -> Cell:
    """Of one that is not signed the failures stand, or damaging its signature would hide them."""
    cell = Cell.read(path, "restore the file: it may hold a failure.")
    if is_trusted(stack.sign, path):
        return cell
    return cell.failures_only().model_copy(update={"lacks_signature": True})


def cells_of(stack: Stack) -> list[Cell]:
    """The oldest first. A file is known by what it says, not by its name."""
    paths = results_folder(stack).glob("*.json")
    own = (path for path in paths if not path.name.startswith(("build-", "release-")))
    cells = (_read(stack, path) for path in own)
    return sorted((cell for cell in cells if cell.stack == stack.name), key=lambda cell: cell.time)


def revision_of(check: str) -> int:
    name = check.removeprefix(ON_VIRTUAL_CARD)
    return next((number for glob, number in _REVISIONS.items() if fnmatchcase(name, glob)), 1)


def is_outdated(check: Check) -> bool:
    is_on_a_card = check.rung == "launch" and check.name != f"{ON_VIRTUAL_CARD}card"
    if is_on_a_card and check.outcome == "pass" and not check.numbers:
        return True  # The card computed nothing then.
    if "gemma2-" in check.name and check.outcome == "pass" and not check.limit:
        return False  # Only what counts as a refusal has changed.
    if not check.revision and (unearned := _UNEARNED_IN_FIRST_RELEASE.get(check.name)):
        return bool(re.match(unearned, check.detail))
    return (check.revision or 1) < revision_of(check.name)
