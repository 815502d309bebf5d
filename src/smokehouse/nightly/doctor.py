"""What this machine and this repository lack for a night, found before one is wasted."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from smokehouse import actions
from smokehouse.errors import BadInput, SmokehouseError, Unavailable, first_few
from smokehouse.image.context import current_context
from smokehouse.image.disk import check_disk_for_splice
from smokehouse.lock.lockfile import Lock, current_lock
from smokehouse.matrix.stack import Matrix
from smokehouse.matrix.starter import outdated_workflows
from smokehouse.nightly.jobs import skipped_stacks
from smokehouse.oci import buildkit
from smokehouse.oci.engine import Engine
from smokehouse.oci.registry import Repository
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.results.signatures import check_signing
from smokehouse.tools.cosign import PRIVATE_KEY, Cosign

State = Literal["fine", "limited", "lacking"]  # A night can do without what is limited.


class Diagnosis(NamedTuple):
    subject: str
    state: State
    detail: str
    fix: str | None = None


class Limit(Exception):
    """A night would still work, and prove or publish less."""

    def __init__(self, message: str, fix: str) -> None:
        self.message, self.fix = message, fix


@dataclass
class Doctor:
    matrix: Matrix

    def diagnoses(self) -> Iterator[Diagnosis]:
        examinations: dict[str, Callable[[], str]] = {
            "engine": self._engine_builds,
            "locks": self._locks_are_current,
            "disk": self._disk,
            "gpu": self._gpu_runtime,
            "registry": self._registry,
            "settings": self._settings,
            "signing": self._signing,
            "runners": self._runners,
            "workflows": self._workflows,
        }
        for subject, examine in examinations.items():
            try:
                yield Diagnosis(subject, "fine", examine())
            except Limit as limit:
                yield Diagnosis(subject, "limited", limit.message, limit.fix)
            except SmokehouseError as error:
                yield Diagnosis(subject, "lacking", error.message, error.fix)

    @cached_property
    def _engine(self) -> Engine | None:
        try:
            return Engine()
        except Unavailable:
            return None

    @cached_property
    def _locks(self) -> dict[str, Lock | BadInput]:
        locks: dict[str, Lock | BadInput] = {}
        for stack in self.matrix.stacks:
            try:
                current_context(stack, lock := current_lock(stack))
                locks[stack.name] = lock
            except BadInput as error:
                locks[stack.name] = error
        return locks

    def _engine_builds(self) -> str:
        engine = self._engine or Engine()  # which says why there is none
        buildkit.check_builder(engine)
        return f"Docker {engine.version} builds reproducibly."

    def _locks_are_current(self) -> str:
        if faults := [each for each in self._locks.values() if isinstance(each, BadInput)]:
            message = "\n".join(fault.message for fault in faults)
            raise BadInput(message, "run `smokehouse lock`, and commit images/.")
        return "every stack is locked and rendered."

    def _disk(self) -> str:
        locks = [lock for lock in self._locks.values() if isinstance(lock, Lock)]
        if not locks:
            raise Limit("with no lock, it is not known how much a build needs.", "lock first.")
        largest = max(locks, key=lambda lock: sum(wheel.size for wheel in lock.wheels))
        folder = self._engine.data_folder if self._engine else None
        check_disk_for_splice(largest, largest.wheels, folder, largest.wheels)
        return f"there is room for the largest stack, {largest.stack}."

    def _gpu_runtime(self) -> str:
        if not any(stack.is_gpu for stack in self.matrix.stacks):
            return "no stack needs one."
        if not shutil.which("nvidia-smi"):
            message = "this machine has no NVIDIA driver, so its cells stop at launch."
            raise Limit(message, "smoke them on a machine that has the card, or in Kubernetes.")
        if not shutil.which("nvidia-container-runtime-hook"):  # which `--gpus` looks for
            message = "this machine has a driver, but Docker cannot give a container its GPUs."
            raise Limit(message, "install NVIDIA's container toolkit, and restart Docker.")
        return "the driver and NVIDIA's container toolkit are installed."

    def _registry(self) -> str:
        if not self.matrix.chosen_registry:
            message = (
                "none is named. A workflow uses its repository's own; here nothing can be pushed."
            )
            raise Limit(message, "write `registry` in the matrix, or set SMOKEHOUSE_REGISTRY.")
        reference = parse_reference(name := self.matrix.repository())
        Repository(reference).check_push()
        is_unlinked = not (actions.own_repository() or self.matrix.stacks[0].repository)
        if reference.host == actions.own_registry() and is_unlinked:
            message = "a package that is first pushed from here would refuse the workflow's token."
            raise Limit(message, "write this repository's address as `repository` in the matrix.")
        return f"this login may push to {name}."

    def _settings(self) -> str:
        if skipped := skipped_stacks(self.matrix):
            message = "\n".join(
                f"{stack} would be skipped: {why}" for stack, why in skipped.items()
            )
            raise Limit(message, "set it here, and among the repository's variables.")
        return "no stack needs a setting that is absent here."

    def _signing(self) -> str:
        if not (settings := self.matrix.sign):
            raise Limit("nothing is signed, so any file can earn a release.", "set `sign`.")
        Cosign(settings).for_verifying()
        if reason := Cosign(settings).why_it_cannot_sign():
            fix = f"give the workflow the secret {PRIVATE_KEY}." if settings.key else "let it sign."
            raise Limit(f"results that are made here do not count: {reason}.", fix)
        check_signing(settings, Progress())
        return f"results are signed by {Cosign(settings).signer}."

    def _runners(self) -> str:
        without = dict.fromkeys(
            target.name
            for stack in self.matrix.stacks
            for target in stack.targets
            if stack.required.get(target.name, "forward") == "forward"
            if target.name not in stack.runners
        )
        if without:
            raise Limit(
                f"no runner is named for {first_few(list(without), 12)}, where a release needs "
                "real hardware. Their stacks can only become candidates.",
                "name one under `runners`, or write `require: launch`.",
            )
        return "each target that needs one has one named."

    def _workflows(self) -> str:
        if outdated := outdated_workflows(self.matrix.file.parent):
            message = f"missing or of an earlier release: {first_few([p.name for p in outdated])}."
            raise Limit(message, "run `smokehouse init --update`.")
        return "they are this release's, or your own."
