"""The commands that one job of the nightly workflow runs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from smokehouse.errors import BadInput, SmokehouseError
from smokehouse.image.disk import check_disk_for_pull
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Matrix, Stack
from smokehouse.nightly.jobs import Work, smoke_jobs, stack_jobs
from smokehouse.nightly.readiness import lock_if_it_never_was, skipped_stacks
from smokehouse.nightly.runner import forget_images
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.smoke.cluster import image_by_digest

# It makes the runner ready, which may fail, and gives the command's arguments.
Preparation = Callable[[], list[str]]


def commands_of_job(
    matrix: Matrix, step: str, number: int | None, progress: Progress
) -> Iterator[Preparation]:
    skipped = skipped_stacks(matrix)
    wanted = [stack for stack in matrix.buildable if stack.name not in skipped]
    jobs = smoke_jobs(matrix) if step == "smoke" else stack_jobs(matrix)
    if step == "release":
        yield partial(_for_all, ["release", "--allow-candidates"], wanted, progress)
    elif step == "scan":
        yield from [lambda: ["scan"]] if matrix.vulnerabilities else []
    elif step == "canary" and number == len(jobs):
        yield partial(_for_all, ["canary", "--only=newest"], wanted, progress)
    elif number is None or number not in range(len(jobs)):
        fix = "see `smokehouse nightly plan`."
        raise BadInput(f"--job must be from 0 to {len(jobs) - 1}.", fix)
    else:
        own = (work for work in jobs[number].work if work[0].name not in skipped)
        for position, work in enumerate(own):
            yield partial(_prepare, step, work, position == 0, progress)


def _for_all(command: list[str], stacks: list[Stack], progress: Progress) -> list[str]:
    for stack in stacks:
        with suppress(SmokehouseError):  # The command says that it has no lock, and goes on.
            lock_if_it_never_was(stack, progress)
    return [*command, *(stack.name for stack in stacks)]


def _prepare(step: str, work: Work, is_first: bool, progress: Progress) -> list[str]:
    stack, targets = work
    if not is_first:
        forget_images()
    lock_if_it_never_was(stack, progress)
    if step == "build":
        return ["build", stack.name, "--push"]
    if step == "canary":
        return ["canary", stack.name, "--only=today"]
    lock, engine = current_lock(stack), Engine()
    image = image_by_digest(stack, lock, None)
    if not engine.image_id(image):
        check_disk_for_pull(lock, engine.data_folder)
    # What each cell must reach is the gate's to say. Here, only a failure is one.
    return ["smoke", stack.name, *map(str, targets), f"--image={image}", "--require=audit"]
