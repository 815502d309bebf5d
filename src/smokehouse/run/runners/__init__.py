"""A runner starts the probes where a stack is installed. Here a plan is taken through one."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from pydantic import TypeAdapter

from smokehouse.engines.vllm.symptoms import STAGES
from smokehouse.errors import Unavailable, tail
from smokehouse.files import cache_folder, checksum_of, code_version
from smokehouse.progress import Progress
from smokehouse.results.cells import Check
from smokehouse.run.journal import OBSERVATION, Journal
from smokehouse.run.protocol import MARKER, STAGE, Account, Known, Observation, Plan, Probe, Stage
from smokehouse.run.verdict import as_check, judge
from smokehouse.run.watch import Watch
from smokehouse.virtual_gpu.description import Card

_STAGE = TypeAdapter(Stage)
_BYTES_FOR_A_JOB = 6 * 2**30  # a server's processes, and two of nvcc's on FlashInfer's sources
_EMULATOR_IS_SLOWER = 10  # times
_CARD_CODE = ("virtual_gpu/**/*.py", "virtual_gpu/api/*", "virtual_gpu/c/**/*.[ch]")


class Runner(Protocol):
    @property
    def key(self) -> str:
        """It changes with anything installed that could change what is observed."""

    @property
    def entrypoint(self) -> Sequence[str]:
        """What starts the server, if that is not its own command."""

    @property
    def resources(self) -> tuple[int, int]:
        """Its cores, and its bytes of memory."""

    @property
    def is_emulated(self) -> bool:
        """Whether the stack is for another processor than the machine has."""

    def output(self, plan: Plan) -> Iterator[str]:
        """The lines of one process of probes, as they come."""

    def end_runs(self) -> None:
        """Those of other threads."""


@dataclass(frozen=True)
class Probed:
    """One target, after its probes."""

    checks: list[Check]
    known: Known


def compiled_key(stack_key: object, card: Card | None) -> str:
    """The stack fixes the input of compilers, and the card their choices."""
    return checksum_of(stack_key, card, card and code_version(*_CARD_CODE))


def compiled_entry(stack_key: object, card: Card | None) -> Path:
    """Where their output is kept."""
    return cache_folder() / "compiled" / compiled_key(stack_key, card)[:32]


def observations_in(lines: Iterable[str], plan: Plan) -> Iterator[Observation]:
    """Each as it comes, and then a `lost` one for each probe that should have answered.

    A log may put a time before each line.
    """
    noise: deque[str] = deque(maxlen=10)
    targets, answered = dict(plan.targets), set()
    for line in lines:
        try:
            fields, _ = json.JSONDecoder().raw_decode(line.partition(MARKER)[2])
            seen = OBSERVATION.validate_python(fields)
        except (ValueError, RecursionError):
            noise.append(line[:500].rstrip())
            continue
        for target in targets.keys() & set(seen.targets):
            targets[target] = targets[target].after(seen.account.learned)
            answered.add((target, seen.name))
        yield seen
    account = Account("\n".join(["the probes stopped before this one.", tail("\n".join(noise))]))
    for name, known in targets.items():
        for probe in plan.probes:
            if probe.is_wanted(known) and (name, probe.name) not in answered:
                yield Observation(probe.name, "lost", account, (name,))


def probed(plan: Plan, observations: Iterable[Observation]) -> dict[str, Probed]:
    by_name = {(target, seen.name): seen for seen in observations for target in seen.targets}
    results = {}
    for target, known in plan.targets.items():
        checks = []
        for probe in plan.probes:
            if probe.is_wanted(known) and (seen := by_name.get((target, probe.name))):
                checks.append(as_check(probe, known, seen))
                known = known.after(seen.account.learned)
        results[target] = Probed(checks, known)
    return results


def _as_sent(probe: Probe, slowness: int) -> Probe:
    return replace(
        probe,
        stages=STAGES,
        deadline=probe.deadline * slowness,
        sequel=probe.sequel and _as_sent(probe.sequel, slowness),
    )


def observe(
    runner: Runner, plan: Plan, watch: Watch, journal: Journal | None = None, side_by_side: int = 1
) -> list[Observation]:
    """A runner that breaks down loses its own probes, and no others."""
    jobs = _jobs(runner) // side_by_side
    slowness = _EMULATOR_IS_SLOWER if runner.is_emulated else 1
    sent = replace(
        plan,
        probes=tuple(_as_sent(probe, slowness) for probe in plan.probes),
        targets={name: replace(k, has_a_spare_core=jobs > 1) for name, k in plan.targets.items()},
        compile_jobs=max(2, jobs),
    )

    def lines() -> Iterator[str]:
        try:
            for line in runner.output(sent):
                if not line.startswith(STAGE):
                    yield line
                    continue
                with suppress(ValueError):
                    if (stage := _STAGE.validate_json(line[len(STAGE) :])).target in plan.targets:
                        watch.goes_on(stage)
        except Unavailable as error:
            yield error.message

    observations, known = [], dict(plan.targets)
    probes = {(name, p.name): p for p in plan.probes for name in known if p.target in (None, name)}
    for seen in observations_in(lines(), plan):
        seen = replace(seen, machine=replace(seen.machine, is_emulated=runner.is_emulated))
        observations.append(seen)
        targets = [target for target in seen.targets if (target, seen.name) in probes]
        if targets and seen.ending != "lost" and (targets[0], seen.name) not in plan.answered:
            probe = probes[targets[0], seen.name]
            outcome = judge(probe, known[targets[0]], seen).outcome
            if journal and outcome != "not-run":
                journal.keep(probe, seen)
            watch.has_ended(seen, outcome)
        known |= {target: known[target].after(seen.account.learned) for target in targets}
    return observations


def _jobs(runner: Runner) -> int:
    cores, memory = runner.resources
    return max(1, min(cores, memory // _BYTES_FOR_A_JOB))


def run_plan(
    runner: Runner, plan: Plan, subject: str, progress: Progress, journal: Journal | None = None
) -> dict[str, Probed]:
    """First what needs no card, then the machine's hardware, then a virtual card for each other."""
    seen: list[Observation] = []
    if journal and (answered := journal.answered(plan)):
        progress.note(f"Going on from an interrupted run, in which {len(answered)} checks ended.")
        plan = replace(plan, answered=answered)

    def learned() -> dict[str, Known]:
        return {target: each.known for target, each in probed(plan, seen).items()}

    for part, title in (
        (plan.part("import", "compile"), f"Probing {subject}"),
        (plan.part("forward"), f"Running {subject} on this machine's hardware"),
    ):
        if part.probes:
            with progress.step(title), Watch(progress) as watch:
                seen += observe(runner, replace(part, targets=learned()), watch, journal)
    launches = []
    for target, known in learned().items():
        if any(probe.is_wanted(known) for probe in plan.part("launch").probes):
            launches.append(replace(plan.part("launch"), targets={target: known}))
    if launches:
        with progress.step(f"Launching {subject} on virtual cards"), Watch(progress) as watch:
            seen += _observe_side_by_side(runner, launches, watch, journal)
    return probed(plan, seen)


def _observe_side_by_side(
    runner: Runner, plans: list[Plan], watch: Watch, journal: Journal | None
) -> list[Observation]:
    """Most of a check keeps one core busy."""
    workers = min(_jobs(runner), len(plans))
    with ThreadPoolExecutor(workers) as pool:
        try:
            runs = pool.map(lambda plan: observe(runner, plan, watch, journal, workers), plans)
            return [seen for own in runs for seen in own]
        except BaseException:  # Ctrl-C reaches this thread alone.
            pool.shutdown(wait=False, cancel_futures=True)
            runner.end_runs()
            raise


def card_of(plan: Plan) -> Card | None:
    """If it is a plan of the launch rung, which is for one target."""
    is_launch = any(probe.rung == "launch" for probe in plan.probes)
    return next(iter(plan.targets.values())).card if is_launch else None
