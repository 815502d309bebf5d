"""Load an image without sending the layers that the engine has from an earlier load.

Both of Docker's stores take an archive that lacks the layers of a prefix that they hold. Neither
tells the digests of an image's compressed layers, so we keep a note of each image that we load.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from pydantic import ValidationError

from smokehouse.errors import BadInput, Unavailable
from smokehouse.files import cache_folder, write_text
from smokehouse.oci.engine import Engine
from smokehouse.oci.layout import Image
from smokehouse.oci.registry import Repository
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.stored import Frozen
from smokehouse.verbose import cache_hit

_NOTES_KEPT = 50


class _Loaded(Frozen):
    image_id: str
    layers: list[str]


def _notes() -> list[Path]:
    return list((cache_folder() / "layers/loaded").glob("*.json"))


def held_prefix(engine: Engine, layers: list[str]) -> list[str]:
    prefixes = []
    for path in _notes():
        with suppress(FileNotFoundError, ValidationError):
            earlier = _Loaded.model_validate_json(path.read_bytes())
            pairs = zip(layers, earlier.layers, strict=False)
            prefixes.append((len(list(takewhile(lambda p: p[0] == p[1], pairs))), earlier.image_id))
    longest_first = sorted(prefixes, reverse=True)
    held = (count for count, image_id in longest_first if count and engine.image_id(image_id))
    return layers[: next(held, 0)]


def load(engine: Engine, image: Image, name: str, advance: Callable[[int], None]) -> str:
    if image_id := engine.id_of(image.digest, image.config_digest):
        cache_hit(f"the image {image.digest}")
        engine.tag(image_id, name)
        return image_id
    layers = [layer["digest"] for layer in image.manifest["layers"]]
    held = held_prefix(engine, layers)
    advance(sum(part["size"] for part in image.parts if part["digest"] in held))
    try:
        image_id = engine.load(image, name, advance, without=held)
    except Unavailable:
        if not held:
            raise
        image_id = engine.load(image, name, lambda _: None)  # They may just have been pruned.
    note = cache_folder() / "layers/loaded" / f"{image.digest.partition(':')[2]}.json"
    write_text(note, _Loaded(image_id=image_id, layers=layers).model_dump_json())
    with suppress(FileNotFoundError):
        for old in sorted(_notes(), key=lambda path: path.stat().st_mtime)[:-_NOTES_KEPT]:
            old.unlink()
    return image_id


def image_for(engine: Engine, name: str, arch: str, progress: Progress) -> str:
    """The engine's image of that name for a processor, pulled if it has none."""
    image_id = engine.image_id(name)
    if not (image_id and engine.arch_of(image_id) == arch):
        reference = parse_reference(name)
        # Of a list of images, an engine starts the one for its own processor.
        if arch != engine.arch and (reference.host or not image_id):
            own = Repository(reference).image_at(reference.version, arch)
            name = f"{reference.name}@{own.digest}" if own else name
        if reference.host or not image_id:
            with progress.step(f"Pulling {name}"):
                image_id = engine.pull(name, arch)
    if not image_id or engine.arch_of(image_id) != arch:
        raise BadInput(f"{name} is no image for {arch}.", "name one that is, or other targets.")
    engine.require_running(image_id)
    return image_id
