"""The files of a stack's own models that the launch rung needs."""

from smokehouse.errors import Unavailable
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.models.hub import download_description
from smokehouse.models.local import Files, files_of_model
from smokehouse.probes.model_files import CONFIG
from smokehouse.progress import Progress


def own_model_files(stack: Stack, lock: Lock, progress: Progress) -> dict[str, Files]:
    """One that is not to be had is left out, and its checks say what they need."""
    files = {}
    for name, model in stack.models.items():
        path = stack.model_folder(name)
        if model.hub:
            try:
                path = download_description(model.hub, (lock.models or {})[model.hub])
            except Unavailable as error:
                progress.note(error.message)
                continue
        if path.is_file() or ((stack.is_gpu or model.hub) and (path / CONFIG).is_file()):
            files[name] = files_of_model(path)
    return files
