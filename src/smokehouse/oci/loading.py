"""Load an image without sending the layers that the engine has from an earlier load.

Both of Docker's stores take an archive that lacks the layers of a prefix that they hold. Neither
tells the digests of an image's compressed layers, so we keep a note of each image that we load.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from pydantic import ValidationError

from smokehouse.errors import Unavailable
from smokehouse.files import cache_folder, write_text
from smokehouse.oci.engine import Engine
from smokehouse.oci.layout import Image
from smokehouse.stored import Frozen
from smokehouse.verbose import cache_hit

_NOTES_KEPT = 50


class _Loaded(Frozen):
    image_id: str
    layers: list[str]


def _notes() -> list[Path]:
    return list((cache_folder() / "layers/loaded").glob("*.json"))


def _held(engine: Engine, layers: list[str]) -> list[str]:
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
    held = _held(engine, layers)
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
