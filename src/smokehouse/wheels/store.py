"""The store: wheels under their sha256. Nothing enters it, or is handed out, unverified."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import requests
from packaging.utils import parse_wheel_filename

from smokehouse import files
from smokehouse.errors import Broken, Unavailable
from smokehouse.parallel import for_each
from smokehouse.progress import Progress
from smokehouse.verbose import cache_hit
from smokehouse.wheels.index import Catalog, local_path
from smokehouse.wheels.session import PARALLEL, retries, unreachable
from smokehouse.wheels.wheel import Download, Origin, Wheel

MAX_WHEEL_BYTES = 16 * 2**30


def stored_file(sha256: str, file: str) -> Path:
    return files.cache_folder() / "wheels" / sha256 / file


def stored_path(wheel: Download) -> Path:
    return stored_file(wheel.sha256, wheel.file)


def missing_bytes(wheels: Sequence[Download]) -> int:
    return sum(wheel.size for wheel in wheels if not stored_path(wheel).exists())


def fetch_all(wheels: Sequence[Download], catalog: Catalog, progress: Progress) -> None:
    verb = "Downloading" if missing_bytes(wheels) else "Verifying"
    largest_first = sorted(wheels, key=lambda wheel: -wheel.size)
    with progress.step(f"{verb} {len(wheels)} wheels", sum(w.size for w in wheels)) as advance:
        for_each(largest_first, lambda wheel, step: fetch(wheel, catalog, step), PARALLEL, advance)


def fetch(
    wheel: Download, catalog: Catalog, advance: Callable[[int], None] = lambda _: None
) -> Path:
    path = stored_path(wheel)
    if path.is_file() and (
        wheel.sha256 in catalog.verified or files.sha256_of(path) == wheel.sha256
    ):
        cache_hit(wheel.file)
        catalog.verified.add(wheel.sha256)
        os.utime(path.parent)  # `cache prune` goes by the last use
        advance(wheel.size)
        return path
    trouble: Exception = Unavailable(
        f"no index and no folder has {wheel.file}.",
        "point PIP_FIND_LINKS at a folder that has it, or lock the stack again with "
        f"--upgrade-package {wheel.name}.",
    )
    if isinstance(wheel, Wheel) and wheel.built_from:
        trouble = Unavailable(
            f"{wheel.file} is not built on this machine.", "run `smokehouse build`."
        )
    for url in catalog.addresses(wheel):
        try:
            with files.replacing(path) as draft:
                found = _download(url, draft, catalog, wheel.size, advance)
                if found != wheel.sha256:
                    raise Broken(
                        f"{url} is not the locked {wheel.file}: its sha256 is {found}, "
                        f"not {wheel.sha256}.",
                        "find out why the file changed. If you trust the new one, lock with "
                        f"--upgrade-package {wheel.name}.",
                    )
            catalog.verified.add(wheel.sha256)
            return path
        except (Broken, Unavailable) as error:
            trouble = error
    raise trouble


def measure(url: str, file: str, catalog: Catalog) -> tuple[str, int]:
    """The hash and size of a wheel whose index gives neither. The download is kept."""
    with files.scratch_folder() as folder:
        draft = folder / file
        sha256 = _download(url, draft, catalog, MAX_WHEEL_BYTES, lambda _: None)
        kept = stored_file(sha256, file)
        kept.parent.mkdir(parents=True, exist_ok=True)
        return sha256, draft.replace(kept).stat().st_size


def _download(
    url: str, draft: Path, catalog: Catalog, most: int, advance: Callable[[int], None]
) -> str:
    attempt = 0
    while True:
        digest, size = hashlib.sha256(), 0
        try:
            with draft.open("wb") as output:
                for chunk in _chunks(url, catalog):
                    output.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
                    if (size := size + len(chunk)) > most:
                        break
            return digest.hexdigest()
        except requests.RequestException as error:
            advance(-size)
            # The session retries until a body starts; one that breaks off is retried here.
            broke_off = size or isinstance(error, requests.exceptions.ChunkedEncodingError)
            if not broke_off or (attempt := attempt + 1) > retries():
                raise unreachable(f"download {url}", error) from None
            time.sleep(0.2 * attempt)


def _chunks(url: str, catalog: Catalog) -> Iterator[bytes]:
    if path := local_path(url):
        yield from files.chunks_of(path)
        return
    with catalog.session.get(url, stream=True, headers={"Accept-Encoding": "identity"}) as response:
        response.raise_for_status()
        yield from response.iter_content(files.CHUNK)


def keep_built(path: Path, origin: Origin | None = None) -> Wheel:
    """Puts a wheel that was just built into the store."""
    name, version, *_ = parse_wheel_filename(path.name)
    sha256, size = files.sha256_of(path), path.stat().st_size
    files.link_or_copy(path, stored_file(sha256, path.name))
    return Wheel(
        name=name, version=str(version), file=path.name, sha256=sha256, size=size, built_from=origin
    )
