"""One image in an OCI layout on disk."""

import hashlib
import json
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from filelock import FileLock

from smokehouse.errors import BadInput
from smokehouse.files import chunks_of, link_or_copy, write_text

# The same for every build, so that equal files make equal layers in any stack on any day.
EPOCH = 315532800
REF_NAME = "org.opencontainers.image.ref.name"
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
_LAYOUT_MARK = '{"imageLayoutVersion":"1.0.0"}'

Descriptor = dict[str, Any]


def _blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def index_of(manifests: list[Descriptor]) -> str:
    return json.dumps({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": manifests})


def check_destination(folder: Path) -> None:
    is_taken = folder.is_file() or any(folder.glob("*"))
    if is_taken and not (folder / "oci-layout").is_file():
        raise BadInput(f"{folder} is not an OCI layout.", "name a new or an empty folder.")


@dataclass(frozen=True)
class Image:
    folder: Path
    descriptor: Descriptor

    @classmethod
    def only_in(cls, folder: Path) -> "Image":
        (found,) = json.loads((folder / "index.json").read_bytes())["manifests"]
        return cls(folder, {key: found[key] for key in ("mediaType", "digest", "size")})

    def blob(self, descriptor: Descriptor) -> Path:
        return self.folder / _blob_name(descriptor["digest"])

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(json.loads(self.blob(self.descriptor).read_bytes()))

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.blob(self.manifest["config"]).read_bytes()))

    @property
    def digest(self) -> str:
        return str(self.descriptor["digest"])

    @property
    def config_digest(self) -> str:
        return str(self.manifest["config"]["digest"])

    @property
    def parts(self) -> list[Descriptor]:
        """The configuration and the layers, each once."""
        parts = [self.manifest["config"], *self.manifest["layers"]]
        return list({part["digest"]: part for part in parts}.values())

    @property
    def size(self) -> int:
        """What a pull downloads."""
        return sum(part["size"] for part in self.parts)

    def layers_but(self, is_left_out: Callable[[str], bool]) -> list[Descriptor]:
        """It is asked of the step that made each. A base may have layers with no history."""
        history = self.config().get("history", [])
        steps = [step.get("created_by", "") for step in history if not step.get("empty_layer")]
        pairs = zip_longest(reversed(self.manifest["layers"]), reversed(steps))
        return [layer for layer, step in pairs if layer and not is_left_out(step or "")][::-1]

    def copy_to(self, folder: Path, name: str) -> None:
        """Add the image to a layout that may hold others, under a name."""
        write_text(folder / "oci-layout", _LAYOUT_MARK)
        for part in (*self.parts, self.descriptor):
            link_or_copy(self.blob(part), folder / _blob_name(part["digest"]))
        index = folder / "index.json"
        with FileLock(folder / ".index.lock"):
            listed = json.loads(index.read_bytes())["manifests"] if index.exists() else []
            others = [m for m in listed if m.get("annotations", {}).get(REF_NAME) != name]
            named = self.descriptor | {"annotations": {REF_NAME: name}}
            write_text(index, index_of([*others, named]))

    def archive(self, name: str, without: Sequence[str] = ()) -> Iterator[bytes]:
        """A tar stream for `docker load`. manifest.json is for engines with no containerd store."""
        annotations = {
            REF_NAME: name.rpartition(":")[2],
            "io.containerd.image.name": f"docker.io/{name}",
        }
        legacy = {
            "Config": _blob_name(self.config_digest),
            "RepoTags": [name],
            "Layers": [_blob_name(layer["digest"]) for layer in self.manifest["layers"]],
        }
        texts = {
            "oci-layout": _LAYOUT_MARK,
            "index.json": index_of([self.descriptor | {"annotations": annotations}]),
            "manifest.json": json.dumps([legacy]),
        }
        for file, text in texts.items():
            yield from _member(file, len(text), iter([text.encode()]))
        for part in (*self.parts, self.descriptor):
            if part["digest"] not in without:
                name = _blob_name(part["digest"])
                yield from _member(name, part["size"], chunks_of(self.blob(part)))
        yield bytes(2 * tarfile.BLOCKSIZE)


def write_image(
    folder: Path, config: dict[str, Any], layers: list[Descriptor], blobs: Mapping[str, Path]
) -> Image:
    """A new layout. `blobs` says where each layer's file is, by its digest."""

    def add(kind: str, document: dict[str, Any]) -> Descriptor:
        text = json.dumps(document, sort_keys=True, separators=(",", ":"))
        digest = f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
        write_text(folder / _blob_name(digest), text)
        return {"mediaType": kind, "digest": digest, "size": len(text)}

    for digest, path in blobs.items():
        link_or_copy(path, folder / _blob_name(digest))
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "layers": layers}
    manifest["config"] = add("application/vnd.oci.image.config.v1+json", config)
    image = Image(folder, add(MANIFEST_TYPE, manifest))
    write_text(folder / "oci-layout", _LAYOUT_MARK)
    write_text(folder / "index.json", index_of([image.descriptor]))
    return image


def _member(name: str, size: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size = size
    yield header.tobuf()
    yield from chunks
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)
