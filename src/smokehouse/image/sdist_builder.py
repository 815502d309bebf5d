"""Build a dependency that has no wheel, in a container of the stack's base with no network."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from smokehouse.errors import Broken, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.image.context import install_argument, script_text
from smokehouse.image.dockerfile import render_stage
from smokehouse.image.request import Options, request_of
from smokehouse.lock.dependencies import Job
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci import buildkit
from smokehouse.oci.engine import Engine, NoEngine
from smokehouse.oci.layout import EPOCH
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch, fetch_all, keep_built
from smokehouse.wheels.wheel import Wheel

_SCRIPTS = ("apt-install.sh", "build_dependency.py", "install_wheels.py", "bytecode.py")


@dataclass(frozen=True)
class ContainerSdistBuilder:
    options: Options
    progress: Progress

    def requirements(self, job: Job) -> list[str]:
        with self._made(job, "requirements") as folder:
            return list(json.loads((folder / "requirements.json").read_bytes()))

    def build(self, job: Job) -> Wheel:
        with self._made(job, "wheel") as folder:
            (wheel,) = (keep_built(path, job.origin) for path in folder.glob("*.whl"))
        if wheel.name != job.name:
            message = f"the source of {job.name} gives a wheel of {wheel.name}."
            raise Broken(message, "correct its name.", job.stack.where(job.name))
        return wheel

    def restore(self, wheel: Wheel, stack: Stack, lock: Lock, catalog: Catalog) -> None:
        assert wheel.built_from
        try:
            fetch(wheel, catalog)
        except Unavailable:
            again = self.build(Job(wheel.name, wheel.built_from, stack, lock, catalog))
            if again.sha256 != wheel.sha256:
                raise Unavailable(
                    f"{wheel.name} builds to other bytes here than the locked {wheel.file}.",
                    f"commit images/{stack.name}/local/ from the machine that locked it, or lock "
                    f"with --upgrade-package {wheel.name}.",
                ) from None

    def restore_all(self, stack: Stack, lock: Lock, catalog: Catalog) -> None:
        for wheel in lock.wheels:
            if wheel.built_from:
                self.restore(wheel, stack, lock, catalog)

    @contextmanager
    def _made(self, job: Job, wanted: str) -> Iterator[Path]:
        try:
            buildkit.check_builder(Engine())
        except NoEngine as absence:
            message = f"{job.name} has no wheel, and is built in a container: {absence.message}"
            raise Unavailable(message, f"{absence.fix} Or leave it out with `omit`.") from None
        wheels = [*job.origin.build, job.lock.installer]
        fetch_all(wheels, job.catalog, self.progress)
        with scratch_folder() as work, self.progress.step(f"Building the {wanted} of {job.name}"):
            project = job.unpack(work / "source")
            texts = _texts(job, wanted, project, project.relative_to(work / "source"))
            stages = {"wheels": wheels}
            request = request_of(work, texts, job.lock, job.catalog, self.options, stages)
            folders = {**request.named_contexts, "source": work / "source"}
            try:
                request = replace(request, named_contexts=folders)
                buildkit.build_files(request, "built", work / "out")
            except Broken as failure:
                fix = "put the headers that it needs in `apt`, or list a wheel of it in `packages`."
                raise Broken(f"{job.name}: {failure.message}", fix) from None
            yield work / "out"


def _texts(job: Job, wanted: str, project: Path, inner: Path) -> dict[str, str]:
    settings = project / "pyproject.toml"
    table = tomllib.loads(settings.read_text("utf-8-sig", "replace")) if settings.is_file() else {}
    texts = {name: script_text(name) for name in _SCRIPTS}
    texts["build-system.json"] = json.dumps(table.get("build-system", {}), default=str)
    texts["Dockerfile"] = render_stage(
        "dependency",
        job.lock,
        apt=["g++", *(["git"] if job.origin.commit else []), *job.stack.apt],
        wheels=list(map(install_argument, job.origin.build)),
        project=str(inner),
        wanted=wanted,
        epoch=EPOCH,
    )
    return texts
