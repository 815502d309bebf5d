"""The wheel of a source entry: built once by the Dockerfile's own stage, and kept by its inputs."""

from filelock import FileLock

from smokehouse.files import checksum_of, scratch_folder, write_text
from smokehouse.image.request import BuildJob, request_for
from smokehouse.image.sdist_builder import ContainerSdistBuilder
from smokehouse.image.source_records import recorded, records_of
from smokehouse.oci import buildkit
from smokehouse.progress import Progress
from smokehouse.wheels.store import fetch_all, keep_built
from smokehouse.wheels.wheel import Wheel


def built_wheel(job: BuildJob, progress: Progress) -> Wheel | None:
    """Also brings the wheels of built dependencies into the store."""
    lock, options = job.lock, job.options
    ContainerSdistBuilder(options, progress).restore_all(job.stack, lock, job.catalog)
    if not (source := lock.source):
        return None
    system = checksum_of(job.base_identity(), options.overrides.get("apt-mirror"))[:32]
    record = records_of(job.stack, lock, source) / f"{system}.json"
    with FileLock(record.with_suffix(".lock")):
        if not options.no_cache and (wheel := recorded(record)):
            return wheel
        buildkit.check_builder(job.engine)
        fetch_all((source, *source.build), job.catalog, progress)
        title = f"Compiling {source.name} {source.version}, which takes long and is done once"
        with scratch_folder() as work, progress.step(title):
            request = request_for(work, job, downloads=(source, *source.build))
            buildkit.build_files(request, "built", work / "built")
            wheel = keep_built(work / "built" / source.wheel_file(lock.python))
        write_text(record, wheel.model_dump_json())
        return wheel
