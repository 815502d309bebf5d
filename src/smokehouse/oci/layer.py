"""Write a tar+gzip layer from deflate streams that exist already.

A gzip file may have many members, and a member's body is a bare deflate stream, as in a zip. So
a layer can be: a member with a tar header, a member with a file exactly as its zip has it, and so
on. Nothing is compressed again. Only the diff ID, the hash of the tar, needs the inflated bytes.
"""

import hashlib
import posixpath
import struct
import tarfile
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

from isal import isal_zlib

from smokehouse.oci.layout import EPOCH, Image, write_image
from smokehouse.stored import Frozen

MEDIA_TYPE = "application/vnd.oci.image.layer.v1.tar+gzip"
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
_STORED_BLOCK = 0xFFFF
_LAST_BLOCK = b"\x01\0\0\xff\xff"


class Layer(Frozen):
    digest: str
    diff_id: str
    size: int


class Piece(NamedTuple):
    """A stretch of a deflate stream, and the bytes that it inflates to. Either may be empty."""

    deflated: bytes
    plain: bytes


def stored(chunks: Iterable[bytes]) -> Iterator[Piece]:
    """Plain bytes as a deflate stream of uncompressed blocks."""
    for chunk in chunks:
        for at in range(0, len(chunk), _STORED_BLOCK):
            block = chunk[at : at + _STORED_BLOCK]
            yield Piece(struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF) + block, block)
    yield Piece(_LAST_BLOCK, b"")


class LayerWriter:
    """Everything is root's and of one time, as in BuildKit's layers."""

    def __init__(self, output: IO[bytes]) -> None:
        self._output = output
        self._digest, self._diff_id, self._size = hashlib.sha256(), hashlib.sha256(), 0
        self._waiting: list[bytes] = []  # padding and headers, until the next file's content
        self._folders = {""}

    def add_folder(self, path: str) -> None:
        missing = []
        while path not in self._folders:
            missing.append(path)
            path = posixpath.dirname(path)
        for folder in reversed(missing):
            self._folders.add(folder)
            self._add_header(folder, tarfile.DIRTYPE, 0o755, 0)

    def add_file(self, path: str, mode: int, size: int, crc: int, pieces: Iterable[Piece]) -> None:
        """The caller answers for `pieces` having this size and CRC."""
        self.add_folder(posixpath.dirname(path))
        self._add_header(path, tarfile.REGTYPE, mode, size)
        self._flush()
        self._member(pieces, crc, size)
        self._waiting.append(bytes(-size % tarfile.BLOCKSIZE))

    def add_bytes(self, path: str, mode: int, data: bytes) -> None:
        self.add_file(path, mode, len(data), isal_zlib.crc32(data), stored([data]))

    def finish(self) -> Layer:
        self._waiting.append(bytes(2 * tarfile.BLOCKSIZE))
        self._flush()
        digest, diff_id = (f"sha256:{each.hexdigest()}" for each in (self._digest, self._diff_id))
        return Layer(digest=digest, diff_id=diff_id, size=self._size)

    def _add_header(self, path: str, kind: bytes, mode: int, size: int) -> None:
        header = tarfile.TarInfo(path)
        header.type, header.mode, header.size, header.mtime = kind, mode, size, EPOCH
        self._waiting.append(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))

    def _flush(self) -> None:
        data = b"".join(self._waiting)
        self._waiting.clear()
        self._member(stored([data]), isal_zlib.crc32(data), len(data))

    def _member(self, pieces: Iterable[Piece], crc: int, size: int) -> None:
        # Small parts are joined, since each call on a hash or a file has its price.
        parts = [_GZIP_HEADER]
        for deflated, plain in pieces:
            self._diff_id.update(plain)
            parts.append(deflated)
            if len(parts) > 3:
                self._write(parts)
        parts.append(struct.pack("<II", crc, size & 0xFFFFFFFF))
        self._write(parts)

    def _write(self, parts: list[bytes]) -> None:
        data = b"".join(parts)
        parts.clear()
        self._digest.update(data)
        self._size += self._output.write(data)


class Step(NamedTuple):
    layer: Layer
    blob: Path
    made_by: str  # for the image's history


def with_layers(image: Image, config: dict[str, Any], steps: Iterable[Step], layout: Path) -> Image:
    """The image under a new configuration, with more layers on top."""
    descriptors = list(image.manifest["layers"])
    blobs = {layer["digest"]: image.blob(layer) for layer in descriptors}
    created = f"{datetime.fromtimestamp(EPOCH, UTC):%Y-%m-%dT%H:%M:%SZ}"
    for layer, blob, made_by in steps:
        descriptors.append({"mediaType": MEDIA_TYPE, "digest": layer.digest, "size": layer.size})
        blobs[layer.digest] = blob
        config["rootfs"]["diff_ids"].append(layer.diff_id)
        config["history"].append({"created": created, "created_by": made_by, "comment": "spliced"})
    return write_image(layout, config, descriptors, blobs)
