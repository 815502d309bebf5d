"""Take one stack's cells as far up the rungs as this machine can."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from smokehouse.audit.findings import Report
from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.hardware.targets import Target
from smokehouse.image.build import build_image, local_name, verified_audit
from smokehouse.image.context import current_context
from smokehouse.image.request import BuildJob, Options
from smokehouse.image.source import built_wheel
from smokehouse.image.source_records import last_built, wheel_in
from smokehouse.lock.lockfile import Lock, current_lock
from smokehouse.matrix.stack import Selection, Stack
from smokehouse.oci.engine import Engine, NoEngine
from smokehouse.oci.loading import image_for
from smokehouse.oci.registry import Repository
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.results.audit_rung import expectations_checksum
from smokehouse.results.cells import RUNGS, Cell, Check, ImageUnderTest, Outcome, Rung, Runner
from smokehouse.run.journal import Journal
from smokehouse.run.judge_wheels import judge_wheels
from smokehouse.run.plan import Conditions, plan_for
from smokehouse.run.protocol import Known, Plan, Probe
from smokehouse.run.runners import Probed, compiled_key, run_plan
from smokehouse.run.runners.container import MODELS_HINT, ContainerRunner, model_mounts
from smokehouse.run.runners.host import HostRunner
from smokehouse.run.serving import own_model_files
from smokehouse.smoke.baking import bake_target
from smokehouse.smoke.environment import installed_as_its_image
from smokehouse.smoke.record import Recorder, image_under_test
from smokehouse.smoke.shared_caches import Entry, SharedCaches
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources


def choose_engine(runner: Runner | None, flag: str | None, progress: Progress) -> Engine | None:
    """None for a virtual environment. `flag` is an option that only a container can honour."""
    if runner == "venv":
        if flag:
            raise BadInput(f"{flag} needs a container.", "leave out `--runner venv`.")
        return None
    try:
        return Engine()
    except NoEngine as absence:
        if runner or flag:
            raise
        progress.note(
            f"Using a virtual environment, since {absence.message} "
            "That proves the locked wheels, not an image."
        )
        return None


@dataclass(frozen=True)
class StackTest:
    engine: Engine | None  # None for a virtual environment
    sources: Sources
    options: Options
    progress: Progress
    image: str | None = None  # None to build one
    deadline: float | None = None
    gpus: list[str] = field(default_factory=list)  # none means all
    rungs: Sequence[Rung] = RUNGS
    folder: Path | None = None  # for the environment, if it is not to be kept in the cache
    is_wanted: Callable[[Probe], bool] = lambda _: True
    ends_at: float | None = None  # by the clock
    registry: str | None = None  # that may have compiler caches, unless `image` names another
    pushes_caches: bool = False
    _journals: list[Journal] = field(default_factory=list)

    def run_all(self, selection: Selection) -> Iterator[tuple[Stack, list[Cell]]]:
        locks = [current_lock(stack) for stack, _ in selection]
        if self.engine and not self.image:  # Drift is refused before the first long build.
            for (stack, _), lock in zip(selection, locks, strict=True):
                current_context(stack, lock)
        for (stack, targets), lock in zip(selection, locks, strict=True):
            yield stack, self._run(stack, lock, targets)
        self._forget()

    def run(self, stack: Stack, lock: Lock, targets: Sequence[Target]) -> list[Cell]:
        cells = self._run(stack, lock, targets)
        self._forget()
        return cells

    def _forget(self) -> None:
        """Only once every stack has its results is there nothing to go on from."""
        is_cut_short = self.ends_at and time.time() >= self.ends_at
        if is_cut_short:
            self.progress.note("The time is up. Another run goes on from here.")
        while self._journals and not is_cut_short:
            self._journals.pop().forget()

    def _run(self, stack: Stack, lock: Lock, targets: Sequence[Target]) -> list[Cell]:
        catalog = Catalog(stack, self.sources)
        image, built, report = None, None, None

        def audit() -> Report:
            return audit_image(stack, lock, built, targets, catalog, self.progress)

        runner: HostRunner | ContainerRunner
        try:
            with scratch_folder() as work:
                if not self.engine:
                    built = last_built(stack, lock)
                    report = audit()
                    runner, compat_folder = installed_as_its_image(
                        stack,
                        lock,
                        built,
                        catalog,
                        work,
                        self.progress,
                        self.folder,
                        self.options.check_disk,
                    )
                    conditions = Conditions(report, in_image=False, compat_folder=compat_folder)
                else:
                    if self.image:
                        image_id = image_for(self.engine, self.image, stack.arch, self.progress)
                        image = image_under_test(stack, self.image, image_id)
                        built = wheel_in(stack, image.digest)
                        report = audit()
                    else:
                        job = BuildJob(stack, lock, catalog, self.engine, self.options)
                        built = built_wheel(job, self.progress)
                        report = audit()
                        image = self._build(replace(job, built=built), report)
                    runner = ContainerRunner(
                        self.engine,
                        image.id,
                        gpus=self.gpus,
                        models=model_mounts(stack),
                        signer=repr(stack.sign),
                    )
                    conditions = Conditions(report, models_hint=MODELS_HINT)
                plan = self._plan(runner, stack, lock, targets, conditions)
                probed = self._probe(runner, plan, stack, lock, image)
        except (Broken, Unavailable) as error:
            probed = {target.name: Probed([_stopped(error)], Known()) for target in targets}
        if not (report and report.verified):  # The wheels may be in the store by now.
            report = audit()
        kind: Runner = "container" if self.engine else "venv"
        is_emulated = bool(self.engine and image and self.engine.arch != stack.arch)
        recorder = Recorder(
            stack, lock, report, kind, image, built, rungs=self.rungs, is_emulated=is_emulated
        )
        return recorder.save(targets, probed)

    def _build(self, job: BuildJob, report: Report) -> ImageUnderTest:
        if all(cell.verdict == "broken" for cell in report.cells):
            fix = "mend it, or probe the wheels anyway with `--runner venv`."
            raise Unavailable("no image is built when the audit fails.", fix)
        report = verified_audit(job, report, self.progress)
        build = build_image(job, report, bake_target, self.progress)
        image_id = job.engine.id_of(build.digest, build.config_digest) or build.digest
        job.engine.require_running(image_id)
        return ImageUnderTest(
            reference=local_name(job.stack),
            id=image_id,
            digest=build.digest,
            config_digest=build.config_digest,
        )

    def _plan(
        self,
        runner: ContainerRunner | HostRunner,
        stack: Stack,
        lock: Lock,
        targets: Sequence[Target],
        conditions: Conditions,
    ) -> Plan:
        files, judges = own_model_files(stack, lock, self.progress), {}
        if stack.is_gpu and "launch" in self.rungs:
            catalog = Catalog(stack, self.sources)
            for name, own in files.items():
                judges[name] = judge_wheels(own, lock.versions, stack, catalog, self.progress)
        conditions = replace(
            conditions,
            deadline=self.deadline,
            entrypoint=runner.entrypoint,
            model_files=files,
            judges=judges,
            rungs=self.rungs,
        )
        plan = plan_for(stack, lock, targets, conditions)
        probes = tuple(filter(self.is_wanted, plan.probes))
        return replace(plan, probes=probes, ends_at=self.ends_at)

    def _probe(
        self,
        runner: ContainerRunner | HostRunner,
        plan: Plan,
        stack: Stack,
        lock: Lock,
        image: ImageUnderTest | None,
    ) -> dict[str, Probed]:
        asked = {name: expectations_checksum(stack, lock, Target(name)) for name in plan.targets}
        journal = Journal({name: (runner.key, asked[name], plan.targets[name]) for name in asked})
        self._journals.append(journal)
        caches = image and plan.part("launch").probes and self._shared_caches(stack, image)
        if not (image and caches and isinstance(runner, ContainerRunner)):
            return run_plan(runner, plan, stack.name, self.progress, journal)
        entries = []
        for name, known in plan.targets.items():
            if known.card:
                key = compiled_key(image.config_digest, known.card)
                entries.append(Entry(name, key, asked[name], runner.archive_for(known.card)))
        with self.progress.step("Fetching compiler caches"):
            caches.fetch(entries)
        probed = run_plan(runner, plan, stack.name, self.progress, journal)
        for entry in entries if self.pushes_caches else ():
            checks = probed[entry.target].checks
            ended = [each for each in checks if each.rung == "launch" and not each.unfinished]
            if ended and entry.archive.exists():
                caches.push(entry, len(ended))
        return probed

    def _shared_caches(self, stack: Stack, image: ImageUnderTest) -> SharedCaches | None:
        named = parse_reference(image.reference)
        if not named.host and self.registry:
            named = parse_reference(self.registry)
        elif not named.host:
            return None
        if not (image.digest and image.config_digest):
            return None
        return SharedCaches(Repository(named), image.digest, stack.sign, self.progress)


def _stopped(error: SmokehouseError) -> Check:
    outcome: Outcome = "fail" if isinstance(error, Broken) else "not-run"
    detail = error.message
    return Check(rung="import", name="install", outcome=outcome, detail=detail, fix=error.fix)
