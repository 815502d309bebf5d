"""The commands that one job of the nightly workflow runs."""

from collections.abc import Callable, Iterator
from functools import partial

from smokehouse.errors import BadInput
from smokehouse.image.disk import check_disk_for_pull
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.stack import Matrix
from smokehouse.nightly.jobs import Work, smoke_jobs, stack_jobs
from smokehouse.nightly.runner import forget_images
from smokehouse.oci.engine import Engine
from smokehouse.smoke.cluster import image_by_digest

# It makes the runner ready, which may fail, and gives the command's arguments.
Preparation = Callable[[], list[str]]


def commands_of_job(matrix: Matrix, step: str, number: int | None) -> Iterator[Preparation]:
    jobs = smoke_jobs(matrix) if step == "smoke" else stack_jobs(matrix)
    if step == "canary" and number == len(jobs):
        yield lambda: ["canary", "--only=newest"]
        return
    if number is None or number not in range(len(jobs)):
        fix = "see `smokehouse nightly plan`."
        raise BadInput(f"--job must be from 0 to {len(jobs) - 1}.", fix)
    for position, work in enumerate(jobs[number].work):
        yield partial(_prepare, step, work, is_first=position == 0)


def _prepare(step: str, work: Work, is_first: bool) -> list[str]:
    stack, targets = work
    if not is_first:
        forget_images()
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
