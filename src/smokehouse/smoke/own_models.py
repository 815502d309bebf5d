"""The files of a stack's own models that the launch rung needs."""

from smokehouse.errors import BadInput, Unavailable
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.models.hub import download_description
from smokehouse.models.local import Files, files_of_model
from smokehouse.progress import Progress


def own_model_files(stack: Stack, lock: Lock, progress: Progress) -> dict[str, Files]:
    """One that is not to be had is left out, and its checks say what they need."""
    files = {}
    for name, model in stack.models.items():
        try:
            if model.hub:
                folder = download_description(model.hub, (lock.models or {})[model.hub])
                files[name] = files_of_model(folder)
            elif stack.is_gpu or not model.may_have_weights:
                files[name] = files_of_model(stack.model_folder(name))
        except (BadInput, Unavailable) as error:
            progress.note(f"The model {name} cannot be launched: {error.message}")
    return files
