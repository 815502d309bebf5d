"""A lock in a virtual environment, with the wheels, the entrypoint and the toolkit of its image."""

import json
from pathlib import Path

from smokehouse.engines.vllm.start import entrypoint_texts, start_settings
from smokehouse.errors import Unavailable
from smokehouse.files import write_text
from smokehouse.hardware import compat
from smokehouse.image import contents
from smokehouse.image.request import unpacked_parts
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.run.install import identity_of, install
from smokehouse.run.runners.host import HostRunner
from smokehouse.run.toolkit import own_toolkit
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.wheel import Wheel


def installed_as_its_image(
    stack: Stack,
    lock: Lock,
    built: Wheel | None,
    catalog: Catalog,
    work: Path,
    progress: Progress,
    folder: Path | None = None,
    checks_disk: bool = True,
) -> tuple[HostRunner, str]:
    """With the folder of `compat`. `work` takes the entrypoint, and `folder` the environment."""
    if lock.source and not built:
        message = f"{lock.source.name} is built from source, which takes an engine."
        raise Unavailable(message, "start a Docker engine, or set DOCKER_HOST to one.")
    wheels = [wheel for layer in contents.built_layers(lock, built) for wheel in layer]
    venv = install(wheels, lock.python, catalog, progress, folder, checks_disk)
    toolkit = own_toolkit(venv, lock.versions, lock.python, lock.conda_part("toolkit"), catalog)
    compat_folder = Path(compat.FOLDER)
    if packages := lock.conda_part("compat"):
        within = compat_folder.relative_to(contents.CONDA)
        compat_folder = unpacked_parts(packages, catalog) / within
    settings = {"start.json": json.dumps(start_settings(stack, lock, str(compat_folder)))}
    for name, text in (entrypoint_texts(lock) | settings).items():
        write_text(work / name, text)
    _, *options, script = contents.ENTRYPOINT
    entrypoint = [f"{venv}/bin/python", *options, str(work / Path(script).name)]
    identity = identity_of(wheels, lock.python)
    return HostRunner(venv, identity, toolkit, True, entrypoint, stack.env), str(compat_folder)
