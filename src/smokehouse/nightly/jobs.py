"""The matrix as jobs. Each job works out the same plan, so only its number passes through YAML."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from smokehouse.errors import BadInput
from smokehouse.hardware.targets import Target
from smokehouse.matrix.stack import Matrix, Stack

HOSTED = ("ubuntu-latest",)
# With the plan, the gate and the canary's job for the newest vLLM, that is 253 of GitHub's 256.
MAX_STACK_JOBS, MAX_SMOKE_JOBS = 50, 150

Work = tuple[Stack, tuple[Target, ...]]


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
        if self.runner == HOSTED:
            return title
        return f"{title} on {self.runner[-1] if others else ', '.join(map(str, targets))}"


def _packed(runner: tuple[str, ...], work: list[Work], count: int) -> list[Job]:
    return [Job(runner, work[start::count]) for start in range(min(count, len(work)))]


def stack_jobs(matrix: Matrix) -> list[Job]:
    work = [(stack, stack.targets) for stack in matrix.buildable]
    return _packed(HOSTED, work, MAX_STACK_JOBS)


def smoke_jobs(matrix: Matrix) -> list[Job]:
    """A stack's targets on one kind of runner share a job, and so one pull of the image."""
    by_runner: dict[tuple[str, ...], list[Work]] = {}
    for stack in matrix.buildable:
        own: dict[tuple[str, ...], list[Target]] = {}
        for target in stack.targets:
            own.setdefault(tuple(stack.runners.get(target.name, HOSTED)), []).append(target)
        for runner, targets in own.items():
            by_runner.setdefault(runner, []).append((stack, tuple(targets)))
    spare, wanted = MAX_SMOKE_JOBS - len(by_runner), sum(map(len, by_runner.values()))
    if spare < 0:
        message = f"the matrix names more than {MAX_SMOKE_JOBS} kinds of runner."
        raise BadInput(message, "give runners with the same hardware the same labels.", matrix.file)
    jobs = []
    for runner, work in by_runner.items():
        fair = len(work) if wanted <= MAX_SMOKE_JOBS else 1 + spare * len(work) // wanted
        jobs += _packed(runner, work, fair)
    return jobs


def plan_of(matrix: Matrix, skipped: Container[str]) -> dict[str, list[dict[str, Any]]]:
    """A job keeps its number when another is skipped, since its runner may have other settings."""

    def listed(jobs: list[Job]) -> list[dict[str, Any]]:
        busy = ((n, job) for n, job in enumerate(jobs) if not job.is_idle(skipped))
        return [{"number": n, "title": job.title, "runner": job.runner} for n, job in busy]

    builds = stack_jobs(matrix)
    newest = {"number": len(builds), "title": "the newest vLLM", "runner": HOSTED}
    return {
        "build": listed(builds),
        "smoke": listed(smoke_jobs(matrix)),
        "canary": [*listed(builds), newest],
    }
