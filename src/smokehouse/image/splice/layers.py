"""A stack's wheel layers: each written from its wheels, in parallel, or taken from the cache."""

import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from isal import isal_zlib

from smokehouse.errors import Broken
from smokehouse.facts.model import Damaged
from smokehouse.files import CHUNK
from smokehouse.image.contents import PREFIX
from smokehouse.image.scripts.bytecode import BATCH, GZIP_TRAILER, cache_path
from smokehouse.image.splice import cache
from smokehouse.image.splice.compiler import Compiled, Compiler
from smokehouse.image.splice.install import Install, pieces_of, plan_install, small_pieces
from smokehouse.oci.layer import Layer, LayerWriter, Piece
from smokehouse.parallel import Advance, for_each
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch, fetch_all, stored_path
from smokehouse.wheels.wheel import Wheel

Batch = tuple[list[str], Future[Compiled]]
_QUIET_SECONDS = 10


@dataclass(frozen=True)
class WheelLayer:
    wheels: tuple[Wheel, ...]
    python: str
    interpreter: str | None  # what identifies the Python that compiles; None for no bytecode

    @property
    def entry(self) -> Path:
        wheels = [(wheel.name, wheel.sha256) for wheel in self.wheels]
        return cache.entry_for("wheels", wheels, PREFIX, self.python, self.interpreter)

    @property
    def blob(self) -> Path:
        return self.entry / "layer.tar.gz"

    @property
    def wheel_bytes(self) -> int:
        return sum(wheel.size for wheel in self.wheels)

    def read(self) -> Layer:
        return Layer.model_validate_json((self.entry / "layer.json").read_bytes())

    def make(
        self, folder: Path, compiler: Compiler | None, advance: Advance, progress: Progress
    ) -> None:
        with (folder / self.blob.name).open("wb", buffering=CHUNK) as output:
            layer = write_layer(output, self.wheels, self.python, compiler, advance, progress)
        (folder / "layer.json").write_text(layer.model_dump_json(), encoding="utf-8")


def missing_of(layers: Sequence[WheelLayer], anew: bool) -> list[WheelLayer]:
    return [layer for layer in layers if anew or not cache.is_cached(layer.entry)]


def make_layers(
    layers: Sequence[WheelLayer],
    catalog: Catalog,
    compiler: Compiler | None,
    workers: int,
    anew: bool,
    progress: Progress,
) -> None:
    missing = missing_of(layers, anew)
    absent = [w for layer in missing for w in layer.wheels if not stored_path(w).exists()]
    if absent:
        fetch_all(absent, catalog, progress)

    def ensure(layer: WheelLayer, advance: Advance) -> None:
        def make(folder: Path) -> None:
            for wheel in layer.wheels:
                fetch(wheel, catalog)  # One from an earlier run is verified just before it is read.
            layer.make(folder, compiler, advance, progress)

        cache.ensure(layer.entry, make, anew)

    work = f"Splicing {len(missing)} of" if missing else "Reusing all"
    title = f"{work} {len(layers)} layers"
    with progress.step(title, sum(layer.wheel_bytes for layer in missing)) as advance:
        for_each(sorted(layers, key=lambda layer: -layer.wheel_bytes), ensure, workers, advance)


@contextmanager
def _opened(wheel: Wheel) -> Iterator[IO[bytes]]:
    try:
        with stored_path(wheel).open("rb") as stream:
            yield stream
    except Damaged as damage:
        message = f"{wheel.file} cannot be installed: {damage}."
        raise Broken(message, "pin another build of it.") from None


def write_layer(
    output: IO[bytes],
    wheels: Sequence[Wheel],
    python: str,
    compiler: Compiler | None,
    advance: Callable[[int], None],
    progress: Progress,
) -> Layer:
    """The wheels must be in the store, and verified."""
    installs = []
    for wheel in wheels:
        with _opened(wheel) as stream:
            installs.append(plan_install(stream, wheel, python))
    # A layer may hold a path once. The later wheel wins, and our bytecode wins over a wheel's.
    owners = {path: install for install in installs for path in install.files}
    for install in installs if compiler else ():
        for path in install.modules():
            owners.pop(cache_path(path, python), None)
    _check_no_file_is_a_folder(owners, installs, wheels)
    writer = LayerWriter(output)
    batches: list[Batch] = []
    for wheel, install in zip(wheels, installs, strict=True):
        for folder in sorted(install.folders):
            writer.add_folder(folder)
        wins = {path for path in install.files if owners.get(path) is install}
        with _opened(wheel) as stream:
            if compiler:
                own = _write_modules(writer, stream, install, wins, compiler, advance)
                batches += _counted(own, len(install.modules()), wheel.name, progress)
            for path in sorted(wins):
                mode, content, _ = install.files[path]
                if isinstance(content, bytes):
                    writer.add_bytes(path, mode, content)
                elif not (compiler and install.is_module(path)):
                    pieces = pieces_of(stream, content)
                    writer.add_file(path, mode, content.file_size, content.CRC, pieces)
                    advance(content.compress_size)
    _write_bytecode(writer, batches, python)
    return writer.finish()


def _check_no_file_is_a_folder(
    owners: dict[str, Install], installs: Sequence[Install], wheels: Sequence[Wheel]
) -> None:
    folders = {*map(posixpath.dirname, owners), *(f for i in installs for f in i.folders)}
    while folders:
        for path in sorted(folders & owners.keys()):
            wheel = wheels[installs.index(owners[path])]
            message = f"{wheel.file} cannot be installed: /{path} is both a file and a folder."
            raise Broken(message, "pin another build of it.")
        folders = set(map(posixpath.dirname, folders)) - {""}


def _write_modules(
    writer: LayerWriter,
    stream: IO[bytes],
    install: Install,
    wins: set[str],
    compiler: Compiler,
    advance: Callable[[int], None],
) -> Iterator[Batch]:
    """Each is inflated once, for the layer and for the compiler."""
    modules = install.modules()
    for at in range(0, len(modules), BATCH):
        paths, items = modules[at : at + BATCH], []
        for path in paths:
            mode, member, _ = install.files[path]
            assert not isinstance(member, bytes)
            pieces = small_pieces(stream, member)
            items += [f"/{path}".encode(), b"".join(piece.plain for piece in pieces)]
            if path in wins:
                writer.add_file(path, mode, member.file_size, member.CRC, pieces)
            advance(member.compress_size)
        yield paths, compiler.submit(items)


def _counted(
    batches: Iterator[Batch], total: int, subject: str, progress: Progress
) -> Iterator[Batch]:
    """Modules are few of the bytes that the bar counts, and under an emulator most of the time."""
    started, done = time.monotonic(), 0
    for paths, future in batches:
        done += len(paths)
        if time.monotonic() - started >= _QUIET_SECONDS:
            progress.stage(subject, f"compiling bytecode ({done} of {total} files)")
        yield paths, future
    progress.stage(subject, None)


def _write_bytecode(writer: LayerWriter, batches: Sequence[Batch], python: str) -> None:
    written = set()
    for paths, future in reversed(batches):
        for path, data in zip(paths, future.result().read(), strict=True):
            if data and path not in written:
                written.add(path)
                deflated, trailer = data[: -GZIP_TRAILER.size], data[-GZIP_TRAILER.size :]
                crc, size = GZIP_TRAILER.unpack(trailer)
                piece = Piece(deflated, isal_zlib.decompress(deflated, -15, size))
                writer.add_file(cache_path(path, python), 0o644, size, crc, [piece])
