"""The matrix as jobs, and the commands that each runs.

Each job works out the same plan, so only its number passes through YAML.
"""

import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from smokehouse.errors import BadInput, SmokehouseError, Unavailable
from smokehouse.hardware.targets import ARM, X86, Target
from smokehouse.image.context import context_of
from smokehouse.image.disk import check_disk_for_pull
from smokehouse.image.request import Options
from smokehouse.image.sdist_builder import ContainerSdistBuilder
from smokehouse.lock.lockfile import current_lock, lock_path, read_lock
from smokehouse.lock.update import Upgrade, updated_lock
from smokehouse.matrix.stack import Matrix, Stack
from smokehouse.nightly.runner import forget_images
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.smoke.cluster import image_by_digest
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources, read_sources

HOSTED = {X86: ("ubuntu-latest",), ARM: ("ubuntu-24.04-arm",)}
# With the plan, the gate and the canary's jobs for the newest vLLM, that is 254 of GitHub's 256.
MAX_STACK_JOBS, MAX_SMOKE_JOBS = 50, 150
# A cell serves the built-in model and each of the user's. With nothing compiled, each may take a
# quarter of an hour, and so many leave a job far from its limit of three hours.
_MODELS_IN_A_JOB = 4

Work = tuple[Stack, tuple[Target, ...]]
# It makes the runner ready, which may fail, and gives the command's arguments.
Preparation = Callable[[], list[str]]


@dataclass(frozen=True)
class Job:
    runner: tuple[str, ...]
    work: list[Work]

    def is_idle(self, skipped: Container[str]) -> bool:
        return all(stack.name in skipped for stack, _ in self.work)

    @property
    def title(self) -> str:
        (stack, targets), *others = self.work
        title = f"{stack.name} and {len(others)} more" if others else stack.name
        if others:
            return title if self.runner in HOSTED.values() else f"{title} on {self.runner[-1]}"
        if self.runner in HOSTED.values() and targets == stack.targets:
            return title
        return f"{title} on {', '.join(map(str, targets))}"


def stack_jobs(matrix: Matrix) -> list[Job]:
    """Each is on a runner with the processor of its stacks."""
    arches, jobs = _arches_of(matrix), []
    for arch in arches:
        work = [(stack, stack.targets) for stack in matrix.stacks if stack.arch == arch]
        count = min(MAX_STACK_JOBS // len(arches), len(work))
        jobs += [Job(HOSTED[arch], work[start::count]) for start in range(count)]
    return jobs


def _arches_of(matrix: Matrix) -> list[str]:
    return [arch for arch in HOSTED if any(stack.arch == arch for stack in matrix.stacks)]


def _parts_of(stack: Stack, targets: list[Target]) -> Iterator[Work]:
    """Each is enough for one job, which pulls the image once for all its targets."""
    part: list[Target] = []
    load = 0
    for target in targets:
        models = 1 + len(stack.models_on(target))
        if part and load + models > _MODELS_IN_A_JOB:
            yield stack, tuple(part)
            part, load = [], 0
        part.append(target)
        load += models
    yield stack, tuple(part)


def _joined(parts: list[Work]) -> list[Work]:
    work = []
    for stack, own in groupby(parts, key=lambda part: part[0]):
        work.append((stack, tuple(target for _, targets in own for target in targets)))
    return work


def smoke_jobs(matrix: Matrix) -> list[Job]:
    """Where GitHub allows too few jobs, each takes several parts."""
    by_runner: dict[tuple[str, ...], list[Work]] = {}
    for stack in matrix.stacks:
        own: dict[tuple[str, ...], list[Target]] = {}
        for target in stack.targets:
            labels = stack.runners.get(target.name, HOSTED[stack.arch])
            own.setdefault(tuple(labels), []).append(target)
        for runner, targets in own.items():
            by_runner.setdefault(runner, []).extend(_parts_of(stack, targets))
    spare, wanted = MAX_SMOKE_JOBS - len(by_runner), sum(map(len, by_runner.values()))
    if spare < 0:
        message = f"the matrix names more than {MAX_SMOKE_JOBS} kinds of runner."
        raise BadInput(message, "give runners with the same hardware the same labels.", matrix.file)
    jobs = []
    for runner, parts in by_runner.items():
        count = len(parts) if wanted <= MAX_SMOKE_JOBS else 1 + spare * len(parts) // wanted
        for number in range(count):
            start, end = (len(parts) * each // count for each in (number, number + 1))
            jobs.append(Job(runner, _joined(parts[start:end])))
    return jobs


def plan_of(matrix: Matrix, skipped: Container[str]) -> dict[str, list[dict[str, Any]]]:
    """A job keeps its number when another is skipped, since its runner may have other settings."""

    def listed(jobs: list[Job]) -> list[dict[str, Any]]:
        busy = ((n, job) for n, job in enumerate(jobs) if not job.is_idle(skipped))
        return [{"number": n, "title": job.title, "runner": job.runner} for n, job in busy]

    builds = stack_jobs(matrix)
    newest = []
    for number, arch in enumerate(_arches_of(matrix), start=len(builds)):
        title = "the newest vLLM" if arch == X86 else f"the newest vLLM on {arch}"
        newest.append({"number": number, "title": title, "runner": HOSTED[arch]})
    return {
        "build": listed(builds),
        "smoke": listed(smoke_jobs(matrix)),
        "canary": [*listed(builds), *newest],
    }


def lacking_setting(stack: Stack, sources: Sources) -> str | None:
    """The default index holds no version with a `+`. No network is used, so all jobs agree."""
    if sources.folders or sources.extras or sources.mirror:
        return None
    try:
        lock = read_lock(stack)
    except BadInput:
        return None  # Its own job says so.
    for wheel in lock.wheels if lock else ():
        pin = stack.pin(wheel.name)
        has_a_place = stack.index_of(wheel.name) or (pin and pin.file) or wheel.built_from
        if "+" in wheel.version and not has_a_place:
            return (
                f"the default index has no {wheel.name} {wheel.version}. Let the variable "
                "PIP_FIND_LINKS name a page that has it, or tie it to its index under `indexes`."
            )
    return None


def skipped_stacks(matrix: Matrix) -> dict[str, str]:
    """Each with its reason."""
    sources = read_sources(matrix.file.parent)
    reasons = {stack.name: lacking_setting(stack, sources) for stack in matrix.stacks}
    return {name: reason for name, reason in reasons.items() if reason}


def lock_if_it_never_was(stack: Stack, progress: Progress) -> None:
    """As after a bare `init`. It resolves as of a fixed date, so each job gets the same lock."""
    if lock_path(stack).exists():
        return
    catalog = Catalog(stack, read_sources(stack.matrix_file.parent))
    with progress.step(f"Locking {stack.name} for this job, since no lock of it is committed"):
        sdist_builder = ContainerSdistBuilder(Options(), progress)
        context_of(stack, updated_lock(stack, catalog, None, Upgrade(), sdist_builder)).write()


def commands_of_job(
    matrix: Matrix, step: str, number: int | None, ends_at: float, progress: Progress
) -> Iterator[Preparation]:
    skipped = skipped_stacks(matrix)
    wanted = [stack for stack in matrix.stacks if stack.name not in skipped]
    jobs = smoke_jobs(matrix) if step == "smoke" else stack_jobs(matrix)
    if step == "release":
        yield partial(_for_all, ["release", "--allow-candidates"], wanted, progress)
    elif step == "scan":
        yield from [lambda: ["scan"]] if matrix.vulnerabilities else []
    elif step == "canary" and (
        arch := dict(enumerate(_arches_of(matrix), len(jobs))).get(number or 0)
    ):
        if stacks := [stack for stack in wanted if stack.arch == arch]:
            yield partial(_for_all, ["canary", "--only=newest", arch], stacks, progress)
    elif number is None or number not in range(len(jobs)):
        fix = "see `smokehouse nightly plan`."
        raise BadInput(f"--job must be from 0 to {len(jobs) - 1}.", fix)
    else:
        own = (work for work in jobs[number].work if work[0].name not in skipped)
        for position, work in enumerate(own):
            yield partial(_prepare, step, work, position == 0, ends_at, progress)


def _for_all(command: list[str], stacks: list[Stack], progress: Progress) -> list[str]:
    for stack in stacks:
        with suppress(SmokehouseError):  # The command says that it has no lock, and goes on.
            lock_if_it_never_was(stack, progress)
    return [*command, *(stack.name for stack in stacks)]


def _prepare(
    step: str, work: Work, is_first: bool, ends_at: float, progress: Progress
) -> list[str]:
    stack, targets = work
    if not is_first:
        forget_images()
    lock_if_it_never_was(stack, progress)
    alone = [stack.name, stack.arch] if stack.shared_tag else [stack.name]
    if step == "build":
        return ["build", *alone, "--push"]
    if step == "canary":
        return ["canary", *alone, "--only=today"]
    if (minutes := (ends_at - time.time()) / 60) <= 0:
        message = f"this job's time was up before it came to {stack.name}."
        raise Unavailable(message, "raise --minutes and the job's limit, or split the matrix.")
    lock, engine = current_lock(stack), Engine()
    image = image_by_digest(stack, lock, None)
    if not engine.image_id(image):
        check_disk_for_pull(lock, engine.data_folder)
    # What each cell must reach is the gate's to say. Here, only a failure is one.
    options = [f"--image={image}", "--require=audit", f"--minutes={minutes}", "--push-caches"]
    return ["smoke", *alone, *map(str, targets), *options]
