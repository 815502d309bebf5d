"""What a server is given of the user's: a model, arguments, and the files that those name."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from smokehouse.engines.vllm.serve_arguments import (
    OF_THE_ADDRESS,
    OF_THE_WEIGHTS,
    REVISIONS,
    ServeArguments,
    switched_off,
)
from smokehouse.errors import BadInput, Unavailable
from smokehouse.files import cache_folder, checksum_of, write_text
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.models import (
    MAX_BYTES,
    Files,
    as_shipped,
    download_description,
    download_weights,
    files_of_model,
    launched_files,
    revision_of,
    with_headers_only,
)
from smokehouse.portable.model_files import CONFIG, TOKENIZERS, files_in
from smokehouse.progress import Progress
from smokehouse.run.protocol import SHIPPED_FILES, Request, Serving, UserModel

_MAX_NAMED_BYTES = 4 * MAX_BYTES
# Only these take a folder by a bare name. `--dtype auto` names none, though there may be one.
_TAKE_FOLDERS = (
    "--lora-modules",
    "--tokenizer",
    "--hf-config-path",
    "--speculative",
    "--chat-template",
)
_OF_A_TOKENIZER = (*TOKENIZERS, "token*", "*_tokens*.json", "merges.txt", "chat_template.*")


def serving_with(
    arguments: ServeArguments,
    entrypoint: Sequence[str],
    model: UserModel | None,
    requests: Sequence[Request] = (),
) -> Serving:
    arguments = arguments.masked()
    return Serving(
        entrypoint=tuple(entrypoint),
        model=model,
        arguments=arguments.without(*OF_THE_ADDRESS, *OF_THE_WEIGHTS, *REVISIONS).words,
        loading=arguments.only(*OF_THE_WEIGHTS).words,
        api_key=arguments.get("--api-key"),
        load_format=arguments.get("--load-format"),
        requests=tuple(requests),
    )


def attached_as(prefix: str, files: Files) -> dict[str, str]:
    return {prefix + name: str(path) for name, path in files.items()}


def files_on_the_hub(name: str, arguments: ServeArguments, locked: str | None = None) -> Files:
    """At the revisions that the arguments ask for, or else at the one that is locked or named."""
    repository, _, named = name.partition("@")
    revision, of_tokenizer, of_code = map(arguments.get, REVISIONS)
    if named and revision not in (None, named):
        raise BadInput(f"{name} and --revision {revision} disagree.", "keep one of the two.")

    def snapshot_at(wanted: str | None) -> Path:
        full = f"{repository}@{wanted}" if wanted else name
        commit = locked if locked and wanted in (None, named) else revision_of(full)
        return download_description(full, commit)

    snapshot = snapshot_at(revision)
    files = files_of_model(snapshot)
    for other, patterns in ((of_tokenizer, _OF_A_TOKENIZER), (of_code, ("*.py",))):
        if other:
            theirs = files_of_model(snapshot_at(other))
            replaced = {each for each in files | theirs if any(map(Path(each).match, patterns))}
            files = {each: path for each, path in files.items() if each not in replaced}
            files |= {each: path for each, path in theirs.items() if each in replaced}
    return dict(sorted(files.items())) | download_weights(name, snapshot.name, snapshot)


def own_model_files(stack: Stack, lock: Lock, progress: Progress) -> dict[str, Files]:
    """One that is not to be had is left out, and its checks say what they need."""
    files = {}
    for name, model in stack.models.items():
        try:
            if model.hub:
                arguments = ServeArguments(tuple(model.args))
                files[name] = files_on_the_hub(model.hub, arguments, (lock.models or {})[model.hub])
            elif stack.is_gpu or not model.may_have_weights:
                files[name] = as_shipped(launched_files(stack.model_folder(name)))
        except (BadInput, Unavailable) as error:
            progress.note(f"The model {name} cannot be launched: {error.message}")
    return files


def _draft_model(value: str) -> Files:
    """The files of a model for speculative decoding, if the value names one."""
    path = Path(value).expanduser()
    if (path / CONFIG).exists():
        return with_headers_only(launched_files(path))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", value) and not path.exists():
        return with_headers_only(files_on_the_hub(value, ServeArguments()))
    return {}


def with_files_attached(arguments: ServeArguments) -> tuple[ServeArguments, Files]:
    """A chat template or an adapter that the arguments name must travel to where the server is."""
    attached: Files = {}
    size = 0
    if settings := switched_off(arguments):  # The rest of that file may hold secrets.
        config = cache_folder() / "runs" / checksum_of(settings)[:32] / "switched-off.yaml"
        write_text(config, json.dumps(settings))
        arguments = arguments.setting("--config", config)

    def attach(name: str, value: str) -> str:
        nonlocal size
        if re.fullmatch(r"--speculative(-config\.|-)model", name) and (
            draft := _draft_model(value)
        ):
            there = (
                f"given/{len(attached)}/{Path(value).name}"  # vLLM tells its method by its name.
            )
            attached.update({f"{there}/{file}": path for file, path in draft.items()})
            return f"{SHIPPED_FILES}/{there}"
        path = Path(os.path.expanduser(value))  # noqa: PTH111 - `~name` need not be a user
        may_be_a_path = name.startswith(_TAKE_FOLDERS) or "/" in value or "." in value
        is_a_label = name.endswith((".name", ".method"))
        if is_a_label or not (value and may_be_a_path and os.path.exists(path)):  # noqa: PTH110
            return value
        there = f"given/{len(attached)}/{path.resolve().name}"
        for file in files_in(path) if path.is_dir() else [path]:
            attached[str(Path(there, file.relative_to(path)))] = file
            if (size := size + file.stat().st_size) > _MAX_NAMED_BYTES:
                message = f"the files that the arguments name have more than {size >> 30} GiB."
                raise BadInput(message, "name a copy that has no model's weights.")
        return f"{SHIPPED_FILES}/{there}"

    return arguments.without(*OF_THE_ADDRESS, "--download-dir").changed(attach), attached
