"""Build one stack from the verified store, for the engine, a layout or a registry."""

import functools
import gc
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from smokehouse import __version__, actions
from smokehouse.audit.findings import Report
from smokehouse.engines.vllm.audit import audit_image
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.files import checksum_of, scratch_folder
from smokehouse.hardware.targets import X86, Target
from smokehouse.image.baked import Baker, baked_layers, layer_file, locked_layers
from smokehouse.image.disk import check_disk_for_dockerfile, check_disk_for_splice
from smokehouse.image.inventory import base_python, system_packages, wheel_licenses
from smokehouse.image.request import Builder, BuildJob, Options, request_for
from smokehouse.image.source import built_wheel
from smokehouse.image.splice.assemble import Splice, obstacle
from smokehouse.image.splice.cache import is_cached
from smokehouse.image.splice.layers import missing_of
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.system import base_image
from smokehouse.matrix.stack import Stack
from smokehouse.oci import buildkit
from smokehouse.oci.engine import Engine
from smokehouse.oci.layer import Step, with_layers
from smokehouse.oci.layout import Image
from smokehouse.oci.loading import held_prefix, load
from smokehouse.oci.registry import Repository
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference, short_digest
from smokehouse.results import now
from smokehouse.results.audit_rung import audits_of
from smokehouse.results.builds import IMAGE_REVISION, Baked, Build, builds_of, save_build
from smokehouse.verbose import cache_hit
from smokehouse.wheels.store import fetch_all
from smokehouse.wheels.wheel import Wheel


def local_name(stack: Stack) -> str:
    return f"smokehouse/vllm:{stack.name}"


def staging_tag(stack: Stack, digest: str) -> str:
    return f"staging-{stack.name}-{short_digest(digest)}"


class NotClear(SmokehouseError):
    """The audit stands in the way of a build."""

    def __init__(self, stack: Stack, report: Report) -> None:
        self.report = report
        if report.verdict == "broken":
            self.exit_code = Broken.exit_code
            message = f"{stack.name} fails its audit, and was not built."
        else:
            self.exit_code = Unavailable.exit_code
            message = f"{stack.name} could not be audited, and was not built."
        super().__init__(message, "mend or waive the findings.")


def audit_job(job: BuildJob, targets: Sequence[Target], progress: Progress) -> Report:
    return audit_image(job.stack, job.lock, job.built, targets, job.catalog, progress)


def build_if_clear(job: BuildJob, baker: Baker, progress: Progress) -> Build:
    """The image is one for all targets, so all are audited, whichever were selected."""
    job = replace(job, built=built_wheel(job, progress))
    report = audit_job(job, job.stack.targets, progress)
    if report.verdict == "clear":
        report = verified_audit(job, report, progress)
    if report.verdict != "clear":
        raise NotClear(job.stack, report)
    return build_image(job, report, baker, progress)


def verified_audit(job: BuildJob, report: Report, progress: Progress) -> Report:
    """A quick audit reads parts of wheels, which no hash covers. A release needs the whole."""
    if report.verified:
        return report
    _check_disk(job, job.options.builder or "splice")
    fetch_all(job.lock.wheels, job.catalog, progress)
    return audit_job(job, [Target(cell.target) for cell in report.cells], progress)


def build_image(job: BuildJob, report: Report, baker: Baker, progress: Progress) -> Build:
    stack, lock, options = job.stack, job.lock, job.options
    builder = _builder(stack, lock, options, progress)
    rendered = job.context.checksum()
    shaping = (__version__, rendered, options.overrides, builder)
    inputs = checksum_of(shaping, job.base_identity(), job.built)
    audits = audits_of(stack, lock, report)
    if earlier := _still_in_engine(job, inputs):
        if any(earlier.audits.get(target) != audit for target, audit in audits.items()):
            earlier = earlier.model_copy(update={"audits": earlier.audits | audits, "time": now()})
            save_build(stack, earlier)
        return earlier
    _check_disk(job, builder)
    if stack.arch != X86 and (options.base or not lock.system):  # Locking has not read it.
        with suppress(Unavailable):  # The engine may have one that no registry has.
            base_image(stack, job.base)
    started = time.monotonic()
    with scratch_folder() as work:
        if builder == "splice":
            gc.collect()  # The audit's facts are held by cycles, and take as much as the splice.
            image = Splice(job).build(work / "layout", progress)
        else:
            image = _by_dockerfile(job, work, progress)
        system, baked = system_packages(image), None
        if stack.bake:
            image, baked = _with_baked_layers(image, job, baker, work, progress)
        wheels = [entry for entry in lock.installed(job.built) if isinstance(entry, Wheel)]
        build = Build(
            stack=stack.name,
            digest=image.digest,
            config_digest=image.config_digest,
            size=image.size,
            inputs=inputs,
            lock=lock.checksum,
            base=job.base,
            apt_snapshot=lock.apt_snapshot if options.uses_snapshot else None,
            overrides=options.overrides,
            os_packages=system.versions,
            os_release=system.release,
            os_sources=system.sources,
            os_purls=system.purls or None,
            licenses=system.licenses | wheel_licenses(wheels),
            python=base_python(image),
            built_by=actions.this_run() or {"builder": socket.gethostname()},
            context=rendered,
            image_revision=IMAGE_REVISION,
            audits=audits,
            builder=builder,
            built=job.built,
            baked=baked,
            seconds=0,
        )
        try:
            pushed = _deliver(image, stack, job.engine, options, progress)
            delivery = {"repository": options.repository, "pushed_bytes": pushed}
            build = build.model_copy(update=delivery)
        finally:  # The digest and the audit hold, though a push fails.
            seconds = round(time.monotonic() - started, 1)
            save_build(stack, build := build.model_copy(update={"seconds": seconds, "time": now()}))
    return build


@contextmanager
def _loading(subject: str, image: Image, progress: Progress) -> Iterator[Callable[[int], None]]:
    """The engine unpacks the layers only once it has them all, which takes the longest."""
    sent = 0
    with ExitStack() as steps:
        advance = steps.enter_context(progress.step(f"Loading {subject}", image.size))

        def count(size: int) -> None:
            nonlocal sent
            if sent < image.size:
                advance(size)
                sent += size
                if sent >= image.size:
                    steps.close()
                    steps.enter_context(progress.step("Unpacking its layers in the engine"))

        yield count


def _with_baked_layers(
    image: Image, job: BuildJob, baker: Baker, work: Path, progress: Progress
) -> tuple[Image, dict[str, Baked]]:
    """They go on top of either builder's image."""

    @functools.cache
    def unbaked() -> str:
        with _loading(f"{job.stack.name}, to bake it", image, progress) as advance:
            return load(job.engine, image, f"smokehouse/unbaked:{job.stack.name}", advance)

    baked = baked_layers(job, unbaked, baker, progress)
    steps = [Step(each, layer_file(each), f"BAKED {target}") for target, each in baked.items()]
    return with_layers(image, image.config(), steps, work / "baked"), baked


def _still_in_engine(job: BuildJob, inputs: str) -> Build | None:
    """An earlier build of the same inputs. It gets the stack's local name back."""
    if not job.options.loads or job.options.no_cache:
        return None
    for earlier in builds_of(job.stack):
        if earlier.inputs != inputs or (earlier.baked or {}) != locked_layers(job):
            continue
        if image_id := job.engine.id_of(earlier.digest, earlier.config_digest):
            cache_hit(f"the image {earlier.digest}")
            job.engine.tag(image_id, local_name(job.stack))
            return earlier
    return None


def _builder(stack: Stack, lock: Lock, options: Options, progress: Progress) -> Builder:
    if options.builder == "dockerfile" or not (reason := obstacle(stack, lock)):
        return options.builder or "splice"
    if options.builder:
        raise BadInput(reason, "leave out --builder, or move the steps.", stack.where("template"))
    progress.note(f"Building {stack.name} from its whole Dockerfile: {reason}")
    return "dockerfile"


def _check_disk(job: BuildJob, builder: Builder) -> None:
    options = job.options
    if not options.check_disk:
        return
    loads = options.loads or job.stack.bake
    if builder == "dockerfile":
        check_disk_for_dockerfile(job.lock, job.engine.data_folder, loads)
        return
    splice = Splice(job)
    missing = missing_of(splice.layers, options.no_cache)
    uncached = [wheel for layer in missing for wheel in layer.wheels]
    to_load = _not_in_engine(splice) if loads else []
    check_disk_for_splice(job.lock, uncached, job.engine.data_folder, to_load)


def _not_in_engine(splice: Splice) -> list[Wheel]:
    """After an upgrade the engine has most layers from the image before."""
    held = 0
    if is_cached(splice.system_entry):
        system = [each["digest"] for each in Image.only_in(splice.system_entry).manifest["layers"]]
        cached = takewhile(lambda layer: is_cached(layer.entry), splice.layers)
        digests = system + [layer.read().digest for layer in cached]
        held = max(len(held_prefix(splice.job.engine, digests)) - len(system), 0)
    return [wheel for layer in splice.layers[held:] for wheel in layer.wheels]


def _by_dockerfile(job: BuildJob, work: Path, progress: Progress) -> Image:
    lock = job.lock
    buildkit.check_builder(job.engine)
    wheels = list(dict.fromkeys(filter(None, (*lock.wheels, lock.installer, job.built))))
    fetch_all(wheels, job.catalog, progress)
    with progress.step(f"Building {lock.stack}"):
        return buildkit.build(request_for(work, job, wheels=wheels), work / "layout")


def _deliver(
    image: Image, stack: Stack, engine: Engine, options: Options, progress: Progress
) -> int | None:
    """Returns how many bytes were pushed."""
    if options.layout:
        image.copy_to(options.layout, stack.name)
    if options.loads:
        with _loading(local_name(stack), image, progress) as advance:
            load(engine, image, local_name(stack), advance)
    if not options.repository:
        return None
    tag = staging_tag(stack, image.digest)
    with progress.step(f"Pushing {options.repository}:{tag}", image.size) as advance:
        return Repository(parse_reference(options.repository)).push(image, tag, advance)
