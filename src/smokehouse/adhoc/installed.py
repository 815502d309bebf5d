"""`check --env` and `check --image`: the audit of what is installed there."""

import tarfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from smokehouse.adhoc.request import Request, Subject, stack_for
from smokehouse.audit.installation import Installation
from smokehouse.audit.package import Package, Unread
from smokehouse.engines.vllm.rules.wheel import reading_of
from smokehouse.errors import BadInput
from smokehouse.facts.installed import Found, read_installed, state_of
from smokehouse.facts.model import Reading
from smokehouse.files import scratch_folder
from smokehouse.hardware.systems import COMMON_LIBRARIES, System
from smokehouse.image import contents
from smokehouse.matrix.pins import Pin
from smokehouse.oci.engine import Container, Engine
from smokehouse.oci.loading import image_for
from smokehouse.parallel import if_killed
from smokehouse.progress import Progress
from smokehouse.run.runners.container import ContainerRunner
from smokehouse.run.runners.host import HostRunner, require_environment
from smokehouse.run.shipping import FOLDER, SCRIPT, Inventory, read_inventory
from smokehouse.run.toolkit import toolkit_for_check
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources


def _installation(
    request: Request, name: str, inventory: Inventory, found: Sequence[Found], system: System
) -> Installation:
    if request.python not in (None, inventory.python):
        raise BadInput(f"{name} has Python {inventory.python}.", "leave out --python.")
    if request.arch != inventory.arch:
        message = f"{name} is for {inventory.arch}, and the targets' hosts are {request.arch}."
        raise BadInput(message, f"name other targets, or add --arch {inventory.arch}.")
    if not found:
        raise BadInput(f"{name} has no packages.", "name the one that vLLM is installed in.")
    packages = {each.name: Package(each.name, each.version, each.facts) for each in found}
    # A system's own packages come with no list of files, and matter only if the stack needs them.
    needed = {"vllm", *(need.name for each in packages.values() for need in each.requires)}
    unread = {}
    for each in found:
        # A run loads a plugin, and so needs no reading of it.
        if each.trouble and (each.name in needed or (each.is_plugin and not request.will_run)):
            why = f"{each.name} {each.version} was not read: {each.trouble}."
            unread[each.name] = Unread(why, "install it from a wheel.")
    pins = tuple(Pin(each.name, f"=={each.version}") for each in found)
    stack = stack_for(replace(request, pins=pins), name, inventory.python)
    listed = frozenset(packages)
    return Installation(
        stack, packages, system, False, request.dtype, unread, listed, is_whole=True
    )


def _reader(inventory: Inventory) -> Callable[[str], Reading]:
    return partial(reading_of, arch=inventory.arch)


def in_environment(request: Request, folder: Path, progress: Progress) -> Subject:
    folder = folder.expanduser().resolve()
    require_environment(folder)
    inventory = HostRunner(folder).inventory
    folders = [Path(each) for each in inventory.folders]
    state = state_of(folders)
    found = read_installed(state, lambda: folders, _reader(inventory), progress)
    # It may be meant for another machine, so what this one lacks is not held against it.
    system = System(request.glibc, libraries=COMMON_LIBRARIES.union(inventory.libraries))
    installation = _installation(request, str(folder), inventory, found, system)

    def runner() -> HostRunner:
        stack, versions = installation.stack, installation.versions
        catalog = Catalog(stack, read_sources(Path()))
        toolkit = toolkit_for_check(folder, False, versions, stack, catalog, progress)
        identity = state + state_of(list(map(Path, inventory.sources)))
        return HostRunner(folder, identity, toolkit, is_ours=False)

    return Subject(installation, runner, {"environment": str(folder)})


def _copy_out(engine: Engine, image_id: str, folders: Sequence[str], work: Path) -> list[Path]:
    def keep(member: tarfile.TarInfo, place: str) -> tarfile.TarInfo | None:
        try:
            return None if "__pycache__" in member.name else tarfile.data_filter(member, place)
        except tarfile.FilterError:
            return None  # A link that leaves the folder would be read from this machine.

    copies = []
    for number, folder in enumerate(folders):
        with engine.files_of(image_id, f"{folder}/.") as archive:
            archive.extractall(work / str(number), filter=keep)
        copies.append(work / str(number))
    return copies


def in_image(request: Request, reference: str, progress: Progress) -> Subject:
    engine = Engine()
    image_id = image_for(engine, reference, request.arch, progress)
    # Our entrypoint takes a model first, as `vllm serve` does. What another takes is not known.
    is_ours = engine.entrypoint(image_id) == list(contents.ENTRYPOINT)
    container = Container(image_id, ["sh", "-c", 'python3 "$@"', "sh", *SCRIPT], (FOLDER,))
    fix = "name an image that has vLLM's Python on its PATH as python3."
    inventory = read_inventory(b"".join(engine.run(container, {}, 120)), reference, fix)
    with scratch_folder() as work, if_killed("rm", "-rf", work):

        def copied() -> list[Path]:
            with progress.step(f"Copying the packages out of {reference}"):
                return _copy_out(engine, image_id, inventory.folders, work)

        found = read_installed(image_id, copied, _reader(inventory), progress)
    system = System(
        inventory.glibc or None,
        libraries=frozenset(inventory.libraries),
        is_complete=True,
        compilers=frozenset(inventory.compilers),
        nvcc=inventory.compilers.get("nvcc"),
    )
    installation = _installation(request, reference, inventory, found, system)
    variables = {**engine.variables_of(image_id), **request.variables}
    stack = replace(installation.stack, env=variables, base=reference)
    installation = replace(installation, stack=stack, is_image=is_ours)
    runner = ContainerRunner(engine, image_id, is_ours)
    return Subject(installation, lambda: runner, {"image": reference})
