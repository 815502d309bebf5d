"""Which stacks a night can build with the settings that it has."""

from smokehouse.errors import BadInput
from smokehouse.image.context import context_of
from smokehouse.image.request import Options
from smokehouse.image.sdist_builder import ContainerSdistBuilder
from smokehouse.lock.lockfile import lock_path, read_lock
from smokehouse.lock.update import Upgrade, updated_lock
from smokehouse.matrix.stack import Matrix, Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources, read_sources


def lacking_setting(stack: Stack, sources: Sources) -> str | None:
    """The default index holds no version with a `+`. No network is used, so all jobs agree."""
    if sources.folders or sources.extras or sources.mirror:
        return None
    try:
        lock = read_lock(stack)
    except BadInput:
        return None  # Its own job says so.
    for wheel in lock.wheels if lock else ():
        pin = stack.pin(wheel.name)
        has_a_place = stack.index_of(wheel.name) or (pin and pin.file) or wheel.built_from
        if "+" in wheel.version and not has_a_place:
            return (
                f"the default index has no {wheel.name} {wheel.version}. Let the variable "
                "PIP_FIND_LINKS name a page that has it, or tie it to its index under `indexes`."
            )
    return None


def skipped_stacks(matrix: Matrix) -> dict[str, str]:
    """Each with its reason."""
    sources = read_sources(matrix.file.parent)
    reasons = {stack.name: lacking_setting(stack, sources) for stack in matrix.buildable}
    return {name: reason for name, reason in reasons.items() if reason}


def lock_if_it_never_was(stack: Stack, progress: Progress) -> None:
    """As after a bare `init`. It resolves as of a fixed date, so each job gets the same lock."""
    if lock_path(stack).exists():
        return
    catalog = Catalog(stack, read_sources(stack.matrix_file.parent))
    with progress.step(f"Locking {stack.name} for this job, since no lock of it is committed"):
        sdist_builder = ContainerSdistBuilder(Options(), progress)
        context_of(stack, updated_lock(stack, catalog, None, Upgrade(), sdist_builder)).write()
