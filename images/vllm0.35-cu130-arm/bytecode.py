"""Compile Python sources so that the same sources give the same bytes, under either builder.

Run as a program it serves the splice: batches come in on standard input, and go out deflated.
"""

from __future__ import annotations

import marshal
import posixpath
import struct
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

# Bytecode depends on what its process compiled before. So each run of this many of a wheel's
# sources, in the order of their paths, gets a new process.
BATCH = 100
GZIP_TRAILER = struct.Struct("<II")  # CRC-32 and size
# The flags 3 mean a checked hash in place of a time.
# Wheels hold templates and examples that do not compile; those get no bytecode.
_PROGRAM = """
import gc, marshal, sys
from importlib.util import MAGIC_NUMBER, source_hash
gc.disable()
results = []
for path, source in marshal.loads(sys.stdin.buffer.read()):
    try:
        code = marshal.dumps(compile(source, path.decode(), "exec", dont_inherit=True))
        results.append(MAGIC_NUMBER + b"\\3\\0\\0\\0" + source_hash(source) + code)
    except Exception:
        results.append(b"")
sys.stdout.buffer.write(marshal.dumps(results))
"""


def cache_path(source: str, python: str) -> str:
    folder, file = posixpath.split(source)
    return posixpath.join(
        folder, "__pycache__", f"{file[:-3]}.cpython-{python.replace('.', '')}.pyc"
    )


def compile_batch(batch: Sequence[tuple[bytes, bytes]]) -> list[bytes]:
    """The content of the .pyc for each absolute path and source, or nothing."""
    output = subprocess.check_output(
        [sys.executable, "-S", "-B", "-W", "ignore", "-c", _PROGRAM],
        input=marshal.dumps(list(batch)),
        env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"},
        cwd="/",
    )
    return list(marshal.loads(output))


def write_bytecode(sources: list[Path]) -> None:
    compiled = compile_batch([(str(path).encode(), path.read_bytes()) for path in sources])
    for source, data in zip(sources, compiled):
        if data:
            path = Path(cache_path(str(source), "{}.{}".format(*sys.version_info)))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)


def send(stream: IO[bytes], items: Sequence[bytes]) -> None:
    stream.write(struct.pack(f"<I{len(items)}I", len(items), *map(len, items)))
    stream.writelines(items)
    stream.flush()


def receive(stream: IO[bytes]) -> list[bytes]:
    """Nothing, if the other side has gone."""
    try:
        (count,) = struct.unpack("<I", stream.read(4))
        sizes = struct.unpack(f"<{count}I", stream.read(4 * count))
    except struct.error:
        return []
    items = [stream.read(size) for size in sizes]
    return items if tuple(map(len, items)) == sizes else []


def _deflated(data: bytes) -> bytes:
    """By the image's own zlib, so that no library of the host has a say in the digest."""
    deflater = zlib.compressobj(1, zlib.DEFLATED, -15)
    return (
        deflater.compress(data) + deflater.flush() + GZIP_TRAILER.pack(zlib.crc32(data), len(data))
    )


def serve() -> None:
    while items := receive(sys.stdin.buffer):
        compiled = compile_batch(list(zip(items[::2], items[1::2])))
        send(sys.stdout.buffer, [data and _deflated(data) for data in compiled])


if __name__ == "__main__":
    serve()
