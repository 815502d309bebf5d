"""The baked layers: what a start on each virtual card compiled, locked by hash in baked.json.

nvcc's output differs from run to run. So a layer is made once, and from then on it is only found:
in the store, or in the registry that an image with it was pushed to.
"""

import os
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from isal import isal_zlib

from smokehouse.errors import Unavailable
from smokehouse.files import checksum_of, link_or_copy, scratch_folder, sha256_of
from smokehouse.hardware.targets import Target
from smokehouse.image.context import BAKED
from smokehouse.image.request import BuildJob
from smokehouse.models import files_of_model
from smokehouse.oci.layer import Layer, LayerWriter, Piece
from smokehouse.oci.registry import Repository
from smokehouse.portable.baked import FOLDER
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.results.builds import Baked
from smokehouse.stored import Stored
from smokehouse.virtual_gpu.cards import card_for
from smokehouse.wheels.store import stored_file

# Compilers' output alone is taken. What was chosen by timing, on a card that keeps no time, is
# beside it: Triton's *.autotune.json, torch's *.best_config, and vLLM's whole torch.compile cache.
_OF_FLASHINFER = re.compile(r".*/(flashinfer/[^/]+/[^/]+/cached_ops/([^/]+)/\2\.so)")
_OF_TRITON = re.compile(
    r".*/([A-Z2-7]{52}|[\w-]{43}|[0-9a-f]{64})/"
    r"(?!.*\.autotune\.json)([^/]+\.(?:cubin|json|llir|ptx|so|source|ttgir|ttir))"
)


class Started(NamedTuple):
    cache: Path  # a tar file of /cache, after the starts
    unfinished: list[str]


# Starts the stack's models in an image, on a virtual card. Its last argument names the bake.
Baker = Callable[[BuildJob, str, Target, str, Progress], Started]


class BakedLock(Stored):
    targets: dict[str, Baked]


def layer_file(baked: Baked) -> Path:
    return stored_file(baked.digest.removeprefix("sha256:"), "baked.tar.gz")


def locked_layers(job: BuildJob) -> dict[str, Baked]:
    """Those of baked.json that are still of this stack."""
    path = job.stack.folder / BAKED
    if not (job.stack.bake and path.exists()):
        return {}
    locked = BakedLock.read(path, "restore it from git, or delete it to bake again.").targets
    return {
        target.name: locked[target.name]
        for target in job.stack.targets
        if target.name in locked and locked[target.name].inputs == _inputs(job, target)
    }


def _inputs(job: BuildJob, target: Target) -> str:
    """vLLM's patches are left out: they change only Triton's kernels, which go by hash."""
    stack, lock = job.stack, job.lock
    wheels = [(w.sha256, w.name != "vllm" and w.patched) for w in lock.wheels]
    models = []
    for name, model in stack.models.items():
        if name in stack.models_on(target):
            files = files_of_model(stack.model_folder(name)) if model.path else {}
            contents = sorted((file, sha256_of(path)) for file, path in files.items())
            models.append((contents or lock.source_of(model), model.args, model.gpus))
    system = (job.base_identity(), lock.python, lock.apt_snapshot.isoformat())
    added = [package.sha256 for package in lock.conda or ()]
    card = card_for(target, stack.target_names)
    return checksum_of(wheels, system, added, sorted(stack.env.items()), models, card)[:32]


def baked_layers(
    job: BuildJob, unbaked: Callable[[], str], baker: Baker, progress: Progress
) -> dict[str, Baked]:
    """`unbaked` loads the image so far into the engine, and gives its id."""
    layers = locked_layers(job)
    for target in job.stack.targets:
        if target.name in layers:
            _fetch(layers[target.name], job, target)
            continue
        inputs = _inputs(job, target)
        started = baker(job, unbaked(), target, inputs, progress)
        for cause in started.unfinished:
            progress.note(f"On {target} only a part is baked: {cause}")
        layers[target.name] = _make_layer(started, target, inputs)
        BakedLock(targets=dict(sorted(layers.items()))).write(job.stack.folder / BAKED)
    return {target.name: layers[target.name] for target in job.stack.targets}


def _fetch(baked: Baked, job: BuildJob, target: Target) -> None:
    path = layer_file(baked)
    if path.is_file() and sha256_of(path) == path.parent.name:
        os.utime(path.parent)  # `cache prune` goes by the last use
        return None
    if job.options.registry:
        with suppress(Unavailable):
            registry = Repository(parse_reference(job.options.registry))
            return registry.download_blob(baked.digest, path)
    message = f"neither this machine nor the registry has the layer that was baked for {target}."
    fix = "run `smokehouse build --push` where it was baked, or delete this file to bake again."
    raise Unavailable(message, fix, job.stack.folder / BAKED)


def compiled_files(cache: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Each with its path in a target's baked folder."""
    for member in filter(tarfile.TarInfo.isfile, cache):
        if found := _OF_FLASHINFER.fullmatch(member.name):
            yield found[1], member
        elif (found := _OF_TRITON.fullmatch(member.name)) and "triton" in member.name:
            yield f"triton/{found[1]}/{found[2]}", member


def _make_layer(started: Started, target: Target, inputs: str) -> Baked:
    with scratch_folder() as work:
        with tarfile.open(started.cache) as cache:
            members = dict(compiled_files(cache))
            layer = _write(work / "layer", f"{FOLDER[1:]}/{target}", cache, members)
        baked = Baked(
            **layer.model_dump(),
            inputs=inputs,
            flashinfer=tuple(sorted(Path(p).stem for p in members if p.startswith("flashinfer/"))),
            triton=len({Path(path).parent for path in members if path.startswith("triton/")}),
            unfinished=tuple(started.unfinished),
        )
        link_or_copy(work / "layer", layer_file(baked))
    return baked


def _write(
    path: Path, folder: str, cache: tarfile.TarFile, members: dict[str, tarfile.TarInfo]
) -> Layer:
    with path.open("wb") as output:
        writer = LayerWriter(output)
        writer.add_folder(folder)
        for name in sorted(members):
            stream = cache.extractfile(members[name])
            data = stream.read() if stream else b""
            piece = Piece(isal_zlib.compress(data, wbits=-15), data)
            writer.add_file(f"{folder}/{name}", 0o644, len(data), isal_zlib.crc32(data), [piece])
        return writer.finish()
