"""Patched files, for the last layer. They hide the wheel's own, so no other layer changes."""

import hashlib

from isal import isal_zlib

from smokehouse.errors import Broken
from smokehouse.image.scripts.bytecode import BATCH, GZIP_TRAILER, cache_path
from smokehouse.image.splice.compiler import Compiler
from smokehouse.image.splice.install import plan_install
from smokehouse.image.splice.members import content_of
from smokehouse.oci.layer import LayerWriter
from smokehouse.portable.edits import edited, record_with
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch
from smokehouse.wheels.wheel import Wheel


def write_patched(
    writer: LayerWriter, wheel: Wheel, python: str, catalog: Catalog, compiler: Compiler
) -> None:
    results = {}
    with fetch(wheel, catalog).open("rb") as stream:
        install = plan_install(stream, wheel, python)
        for file in wheel.patched.files if wheel.patched else ():
            path = f"{install.packages}/{file.path}"
            mode, own, _ = install.files.get(path, (0o644, b"", ""))
            data = edited(own if isinstance(own, bytes) else content_of(stream, own), file.edits)
            if hashlib.sha256(data).hexdigest() != file.sha256:
                message = f"{file.path} of {wheel.file} is not the file that was patched."
                raise Broken(message, f"lock again with --upgrade-package {wheel.name}.")
            writer.add_bytes(path, mode, data)
            results[file.path] = data
    mode, record, _ = install.files[install.record]
    assert isinstance(record, bytes)
    writer.add_bytes(install.record, mode, record_with(record, results))
    paths = [f"{install.packages}/{path}" for path in results]
    sources = list(zip(paths, results.values(), strict=True))
    for at in range(0, len(sources), BATCH):
        batch = sources[at : at + BATCH]
        items = [item for path, data in batch for item in (f"/{path}".encode(), data)]
        for (path, _), code in zip(batch, compiler.submit(items).result().read(), strict=True):
            if code:
                plain = isal_zlib.decompress(code[: -GZIP_TRAILER.size], -15)
                writer.add_bytes(cache_path(path, python), 0o644, plain)
