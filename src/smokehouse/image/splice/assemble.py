"""The system stage, the wheel layers and the lock, joined as the Dockerfile's last stage would."""

import functools
import hashlib
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from isal import isal_zlib

from smokehouse.errors import Broken
from smokehouse.files import checksum_of, scratch_folder
from smokehouse.image import contents
from smokehouse.image.context import SYSTEM_FILES
from smokehouse.image.dockerfile import INSTALL, render_dockerfile, stages_of
from smokehouse.image.request import BuildJob, request_for
from smokehouse.image.scripts.bytecode import BATCH, GZIP_TRAILER, cache_path
from smokehouse.image.splice import cache
from smokehouse.image.splice.compiler import Compiler
from smokehouse.image.splice.install import content_of, plan_install
from smokehouse.image.splice.layers import WheelLayer, make_layers
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci import buildkit
from smokehouse.oci.layer import Layer, LayerWriter, Step, with_layers
from smokehouse.oci.layout import Image
from smokehouse.oci.loading import load
from smokehouse.portable.edits import edited, record_with
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch
from smokehouse.wheels.wheel import Wheel

MAX_WORKERS = 8  # Past that the disk is the limit, and memory grows.


def obstacle(stack: Stack, lock: Lock) -> str | None:
    """Why the splice cannot stand in for this stack's Dockerfile."""
    if not stack.template:
        return None
    theirs = stages_of(render_dockerfile(stack, lock))
    ours = stages_of(render_dockerfile(replace(stack, template=None), lock))
    if theirs.rest == ours.rest and theirs.system:
        return None
    return (
        f"{stack.template.name} has steps outside the `system` stage, which the splice cannot run."
    )


def wheel_layers(lock: Lock, built: Wheel | None, interpreter: str | None) -> list[WheelLayer]:
    groups = contents.built_layers(lock, built)
    return [WheelLayer(tuple(group), lock.python, interpreter) for group in groups]


class Splice:
    def __init__(self, job: BuildJob) -> None:
        self.job = job
        context, base = job.context, job.base_identity()
        system_text = stages_of(context.texts["Dockerfile"]).system
        texts = {name: text for name, text in context.texts.items() if name in SYSTEM_FILES}
        own: dict[str, str] = {}
        python = job.lock.conda_part("python")
        interpreter = checksum_of(base, python) if python else base
        if job.stack.template:  # It may copy any file of the folder, and may change the Python.
            texts = {name: text for name, text in context.texts.items() if name != "Dockerfile"}
            own = context.own_hashes()
            interpreter = checksum_of(interpreter, system_text, own)
        mirror = job.options.overrides.get("apt-mirror")
        self.system_entry = cache.entry_for("system", system_text, texts, own, base, mirror)
        self.layers = wheel_layers(job.lock, job.built, interpreter)

    def build(self, layout: Path, progress: Progress) -> Image:
        system = self.system(progress)
        workers = self.job.options.workers or min(os.cpu_count() or 1, MAX_WORKERS)
        in_engine = functools.cache(lambda: self._load(system))
        with scratch_folder() as work:
            with closing(Compiler(in_engine, workers)) as compiler:
                catalog, anew = self.job.catalog, self.job.options.no_cache
                make_layers(self.layers, catalog, compiler, workers, anew, progress)
                last = self._last_layer(work / "last", compiler)
            steps = [
                Step(each.read(), each.blob, f"{INSTALL} {' '.join(w.file for w in each.wheels)}")
                for each in self.layers
            ]
            steps.append(Step(last, work / "last", "COPY lock.json start.json"))
            config = system.config()
            config["config"] = self._settings(config["config"])
            return with_layers(system, config, steps, layout)

    def system(self, progress: Progress) -> Image:
        def make(folder: Path) -> None:
            buildkit.check_builder(self.job.engine)
            with scratch_folder() as work, progress.step("Building the system stage"):
                request = request_for(work, self.job)
                buildkit.build(request, folder, "system")

        cache.ensure(self.system_entry, make, self.job.options.no_cache)
        return Image.only_in(self.system_entry)

    def _load(self, system: Image) -> str:
        known = self.job.engine.id_of(system.digest, system.config_digest)
        name = f"smokehouse/system:{self.job.stack.name}"
        image_id = known or load(self.job.engine, system, name, lambda _: None)
        self.job.engine.require_running(image_id)
        return image_id

    def _last_layer(self, path: Path, compiler: Compiler) -> Layer:
        """The patches and the lock, which change together."""
        lock = self.job.lock
        with path.open("wb") as output:
            writer = LayerWriter(output)
            for wheel in lock.patched:
                write_patched(writer, wheel, lock.python, self.job.catalog, compiler)
            for name in ("lock.json", "start.json"):
                writer.add_bytes(
                    f"etc/smokehouse/{name}", 0o644, self.job.context.texts[name].encode()
                )
            return writer.finish()

    def _settings(self, system: dict[str, Any]) -> dict[str, Any]:
        stack, base = self.job.stack, self.job.base
        variables = dict(entry.partition("=")[::2] for entry in system["Env"]) | dict(stack.env)
        labels = {
            **(system.get("Labels") or {}),
            **contents.labels(stack, self.job.lock),
            "org.opencontainers.image.base.name": base.partition("@")[0],
            "org.opencontainers.image.base.digest": base.rpartition("@")[2],
        }
        return system | {
            "Env": [f"{name}={value}" for name, value in variables.items()],
            "Labels": labels,
            "WorkingDir": contents.CACHE,
            "User": contents.USER,
        }


def write_patched(
    writer: LayerWriter, wheel: Wheel, python: str, catalog: Catalog, compiler: Compiler
) -> None:
    results = {}
    with fetch(wheel, catalog).open("rb") as stream:
        install = plan_install(stream, wheel, python)
        for file in wheel.patched.files if wheel.patched else ():
            path = f"{install.packages}/{file.path}"
            mode, own, _ = install.files.get(path, (0o644, b"", ""))
            data = edited(own if isinstance(own, bytes) else content_of(stream, own), file.edits)
            if hashlib.sha256(data).hexdigest() != file.sha256:
                message = f"{file.path} of {wheel.file} is not the file that was patched."
                raise Broken(message, f"lock again with --upgrade-package {wheel.name}.")
            writer.add_bytes(path, mode, data)
            results[file.path] = data
    mode, record, _ = install.files[install.record]
    assert isinstance(record, bytes)
    writer.add_bytes(install.record, mode, record_with(record, results))
    paths = [f"{install.packages}/{path}" for path in results]
    sources = list(zip(paths, results.values(), strict=True))
    for at in range(0, len(sources), BATCH):
        batch = sources[at : at + BATCH]
        items = [item for path, data in batch for item in (f"/{path}".encode(), data)]
        for (path, _), code in zip(batch, compiler.submit(items).result().read(), strict=True):
            if code:
                plain = isal_zlib.decompress(code[: -GZIP_TRAILER.size], -15)
                writer.add_bytes(cache_path(path, python), 0o644, plain)
