"""Take one stack's cells as far up the rungs as this machine can."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from smokehouse.audit.findings import Report
from smokehouse.audit.wheels import audit_image, system_of
from smokehouse.errors import Broken, Unavailable
from smokehouse.hardware.targets import Target
from smokehouse.image.build import Options, build_image, id_in_engine, local_name
from smokehouse.image.disk import check_disk_for_venv
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import Cell, Check, ImageUnderTest, combined, rungs_of, save_cell
from smokehouse.smoke.audit_rung import audit_checks
from smokehouse.smoke.container import run_in_container
from smokehouse.smoke.import_rung import checks_from, plan_for
from smokehouse.smoke.venv import run_in_venv
from smokehouse.wheels.index import Catalog

NOT_BUILT = "Smokehouse does not have this rung yet."


@dataclass(frozen=True)
class Climber:
    engine: Engine | None  # None for a virtual environment
    options: Options
    image: str | None
    deadline: float
    progress: Progress

    def climb(self, catalog: Catalog, lock: Lock, targets: Sequence[Target]) -> list[Cell]:
        stack = catalog.stack
        report = audit_image(catalog, lock.packages, targets, self.progress)
        image, checks = self._import_rung(catalog, lock, targets, report)
        if not report.verified:  # The wheels may be in the store by now.
            report = audit_image(catalog, lock.packages, targets, self.progress)
        return [
            self._record(stack, lock, t, image, report, checks[t.name] + audit_checks(report, t))
            for t in targets
        ]

    def _import_rung(
        self, catalog: Catalog, lock: Lock, targets: Sequence[Target], report: Report
    ) -> tuple[ImageUnderTest | None, dict[str, list[Check]]]:
        stack, image = catalog.stack, None
        system = replace(system_of(stack), libraries=frozenset(report.system_libraries))
        plan = plan_for(stack, lock, targets, self.deadline, system if self.engine else None)
        try:
            if self.engine:
                if not self.image and all(cell.verdict == "broken" for cell in report.cells):
                    fix = "mend it, or probe the wheels anyway with `--runner venv`."
                    raise Unavailable("no image is built when the audit fails.", fix)
                image = self._image(self.engine, catalog, lock)
                with self.progress.step(f"Probing {stack.name}"):
                    output = run_in_container(self.engine, image.id, plan)
            else:
                if self.options.check_disk:
                    check_disk_for_venv(lock)
                output = run_in_venv(catalog, lock, plan, self.progress)
        except (Broken, Unavailable) as error:
            stopped = Check(
                rung="import",
                name="install",
                outcome="fail" if isinstance(error, Broken) else "not-run",
                detail=error.message,
                fix=error.fix,
            )
            return image, {target.name: [stopped] for target in targets}
        return image, checks_from(plan, output)

    def _image(self, engine: Engine, catalog: Catalog, lock: Lock) -> ImageUnderTest:
        if self.image:
            image_id = engine.image_id(self.image) or engine.pull(self.image)
            known = (b for b in builds_of(catalog.stack) if image_id in (b.digest, b.config_digest))
            build = next(known, None)
        else:
            build = build_image(catalog, lock, engine, self.options, self.progress)
            image_id = id_in_engine(build, engine) or build.digest
        return ImageUnderTest(
            reference=self.image or local_name(catalog.stack),
            id=image_id,
            digest=build.digest if build else None,
            config_digest=build.config_digest if build else None,
        )

    def _record(
        self,
        stack: Stack,
        lock: Lock,
        target: Target,
        image: ImageUnderTest | None,
        report: Report,
        found: list[Check],
    ) -> Cell:
        by_rung = {
            rung: [check for check in found if check.rung == rung]
            or [Check(rung=rung, name=rung, outcome="not-run", detail=NOT_BUILT)]
            for rung in rungs_of(target)
        }
        cell = Cell(
            stack=stack.name,
            target=target.name,
            runner="container" if self.engine else "venv",
            lock=lock.checksum,
            image=image,
            wheels_verified=report.verified,
            oldest_driver=next(c.oldest_driver for c in report.cells if c.target == target.name),
            rungs={rung: combined(c.outcome for c in checks) for rung, checks in by_rung.items()},
            checks=tuple(check for checks in by_rung.values() for check in checks),
        )
        save_cell(stack, cell)
        return cell
