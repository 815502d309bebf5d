"""Take one stack's cells as far up the rungs as this machine can."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from smokehouse.audit.findings import Report
from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.hardware.targets import Target
from smokehouse.image.build import build_image, local_name, verified_audit
from smokehouse.image.context import current_context
from smokehouse.image.disk import check_disk_for_venv
from smokehouse.image.request import Options, Order
from smokehouse.image.source import built_wheel
from smokehouse.image.source_records import last_built, wheel_in
from smokehouse.lock.lockfile import Lock, current_lock
from smokehouse.matrix.select import Selection
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Engine, NoEngine
from smokehouse.progress import Progress
from smokehouse.results.cells import RUNGS, Cell, Check, ImageUnderTest, Outcome, Rung, Runner
from smokehouse.smoke.answers import Probed, read_answers
from smokehouse.smoke.baking import bake_target
from smokehouse.smoke.container import MODELS_HINT, run_in_containers
from smokehouse.smoke.own_models import own_model_files
from smokehouse.smoke.plan import Plan, Probe, environment_in_image, plan_for
from smokehouse.smoke.record import Recorder, image_under_test
from smokehouse.smoke.venv import Installer, run_in_venv
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources
from smokehouse.wheels.wheel import Wheel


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
class Climber:
    engine: Engine | None  # None for a virtual environment
    sources: Sources
    options: Options
    progress: Progress
    image: str | None = None  # None to build one
    deadline: float | None = None
    gpus: list[str] = field(default_factory=list)  # none means all
    rungs: Sequence[Rung] = RUNGS
    installer: Installer | None = None  # None for a fresh environment
    is_wanted: Callable[[Probe], bool] = lambda _: True

    def climb_all(self, selection: Selection) -> Iterator[tuple[Stack, list[Cell]]]:
        locks = [current_lock(stack) for stack, _ in selection]
        if self.engine and not self.image:  # Drift is refused before the first long build.
            for (stack, _), lock in zip(selection, locks, strict=True):
                current_context(stack, lock)
        for (stack, targets), lock in zip(selection, locks, strict=True):
            yield stack, self.climb(stack, lock, targets)

    def climb(self, stack: Stack, lock: Lock, targets: Sequence[Target]) -> list[Cell]:
        catalog = Catalog(stack, self.sources)
        image, built, report = None, None, None

        def audit() -> Report:
            return audit_image(stack, lock, built, targets, catalog, self.progress)

        try:
            if not self.engine:
                built = last_built(stack, lock)
                report = audit()
                probed = self._in_venv(stack, lock, catalog, built, targets, report)
            else:
                if self.image:
                    image_id = self.engine.image_id(self.image) or self.engine.pull(self.image)
                    image = image_under_test(stack, self.image, image_id)
                    built = wheel_in(stack, image.digest)
                    report = audit()
                else:
                    order = Order(stack, lock, catalog, self.engine, self.options)
                    built = built_wheel(order, self.progress)
                    report = audit()
                    image = self._build(replace(order, built=built), report)
                probed = self._in_containers(self.engine, image, stack, lock, targets, report)
        except (Broken, Unavailable) as error:
            probed = {target.name: Probed([_stopped(error)], {}) for target in targets}
        if not (report and report.verified):  # The wheels may be in the store by now.
            report = audit()
        runner: Runner = "container" if self.engine else "venv"
        recorder = Recorder(stack, lock, report, runner, image, built, rungs=self.rungs)
        return recorder.save(targets, probed)

    def _narrowed(self, plan: Plan) -> Plan:
        return plan | {"probes": list(filter(self.is_wanted, plan["probes"]))}

    def _build(self, order: Order, report: Report) -> ImageUnderTest:
        if all(cell.verdict == "broken" for cell in report.cells):
            fix = "mend it, or probe the wheels anyway with `--runner venv`."
            raise Unavailable("no image is built when the audit fails.", fix)
        report = verified_audit(order, report, self.progress)
        build = build_image(order, report, bake_target, self.progress)
        return ImageUnderTest(
            reference=local_name(order.stack),
            id=order.engine.id_of(build.digest, build.config_digest) or build.digest,
            digest=build.digest,
            config_digest=build.config_digest,
        )

    def _in_containers(
        self,
        engine: Engine,
        image: ImageUnderTest,
        stack: Stack,
        lock: Lock,
        targets: Sequence[Target],
        report: Report,
    ) -> dict[str, Probed]:
        environment = replace(
            environment_in_image(stack, lock, report, self.deadline),
            entrypoint=engine.entrypoint(image.id),
            models_hint=MODELS_HINT,
            model_files=own_model_files(stack, lock, self.progress),
            rungs=self.rungs,
        )
        plan = self._narrowed(plan_for(stack, lock, targets, environment))
        output = run_in_containers(engine, image.id, stack, plan, self.gpus, self.progress)
        return read_answers(plan, output)

    def _in_venv(
        self,
        stack: Stack,
        lock: Lock,
        catalog: Catalog,
        built: Wheel | None,
        targets: Sequence[Target],
        report: Report,
    ) -> dict[str, Probed]:
        if lock.source and not built:
            message = f"{lock.source.name} is built from source, which takes an engine."
            raise Unavailable(message, "start a Docker engine, or set DOCKER_HOST to one.")
        if self.options.check_disk:
            check_disk_for_venv(lock)
        with scratch_folder() as work:
            installer = self.installer or Installer(work)
            venv = installer.install(stack, lock, built, catalog, self.progress)
            environment = replace(
                environment_in_image(stack, lock, report, self.deadline),
                system=None,
                entrypoint=venv.entrypoint,
                compat_folder=venv.compat_folder,
                model_files=own_model_files(stack, lock, self.progress),
                rungs=self.rungs,
            )
            plan = self._narrowed(plan_for(stack, lock, targets, environment))
            return read_answers(plan, run_in_venv(venv, plan, self.progress))


def _stopped(error: SmokehouseError) -> Check:
    outcome: Outcome = "fail" if isinstance(error, Broken) else "not-run"
    return Check(
        rung="import", name="install", outcome=outcome, detail=error.message, fix=error.fix
    )
