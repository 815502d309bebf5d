"""The choices of a build, and what BuildKit is handed for them."""

import hashlib
import secrets
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from smokehouse.credentials import redact
from smokehouse.files import link_or_copy, scratch_folder, sha256_of, write_text
from smokehouse.hardware.targets import X86
from smokehouse.image.context import Context, current_context
from smokehouse.image.splice import cache
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci import buildkit
from smokehouse.oci.engine import Engine
from smokehouse.reference import parse_reference
from smokehouse.wheels import conda
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch, stored_path
from smokehouse.wheels.wheel import CondaPackage, Download, Wheel

Builder = Literal["splice", "dockerfile"]


@dataclass(frozen=True)
class Options:
    base: str | None = None
    apt_mirror: str | None = None
    network: str | None = None
    no_cache: bool = False
    check_disk: bool = True
    layout: Path | None = None  # keep the image in this OCI layout
    repository: str | None = None  # push it here
    builder: Builder | None = None  # None for the splice, wherever it can honour the template
    workers: int | None = None
    registry: str | None = None  # where baked layers are looked for

    @property
    def loads(self) -> bool:
        return not (self.layout or self.repository)

    @property
    def uses_snapshot(self) -> bool:
        return not self.apt_mirror or "@SNAPSHOTID@" in self.apt_mirror

    @property
    def overrides(self) -> dict[str, str]:
        mirrors = ",".join(map(redact, (self.apt_mirror or "").split(",")))
        overridden = {"base": self.base, "apt-mirror": mirrors}
        return {key: value for key, value in overridden.items() if value}


@dataclass(frozen=True)
class BuildJob:
    """What a builder is given."""

    stack: Stack
    lock: Lock
    catalog: Catalog
    engine: Engine
    options: Options
    built: Wheel | None = None  # what the lock's source gave

    @cached_property
    def context(self) -> Context:
        return current_context(self.stack, self.lock)

    @property
    def base(self) -> str:
        return self.options.base or self.lock.base

    def base_identity(self) -> str:
        """For cache keys. A tag may have moved, so one that the engine lacks matches nothing."""
        digest = parse_reference(self.base).digest
        image = digest or self.engine.image_id(self.base) or secrets.token_hex()
        return image if self.stack.arch == X86 else f"{image} {self.stack.arch}"


def apt_source(mirror: str) -> str:
    """A name for the mirror in BuildKit's cache, which a secret does not enter."""
    return "mirror-" + hashlib.sha256(mirror.encode()).hexdigest()[:12]


def request_for(work: Path, job: BuildJob, **stages: Iterable[Download]) -> buildkit.Request:
    """Each of `stages` is replaced by a folder of those files from the store."""
    for name, path in job.context.own_files().items():
        (work / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, work / "context" / name)
    return request_of(work, job.context.texts, job.lock, job.catalog, job.options, stages)


def request_of(
    work: Path,
    texts: Mapping[str, str],
    lock: Lock,
    catalog: Catalog,
    options: Options,
    stages: Mapping[str, Iterable[Download]],
) -> buildkit.Request:
    folder = work / "context"
    for name, text in texts.items():
        write_text(folder / name, text)
    for stage, downloads in stages.items():
        for download in downloads:
            link_or_copy(stored_path(download), work / stage / download.file)
    # Nothing is downloaded in a build of ours, but BuildKit would still look that image up.
    arguments = {"DOWNLOADER": options.base or lock.base}
    arguments |= {"BASE": options.base} if options.base else {}
    secret_files = {}
    if options.apt_mirror:
        address = options.overrides["apt-mirror"]
        arguments["APT_SOURCE"] = apt_source(address)
        secret_files["apt-mirror"] = work / "apt-mirror"
        write_text(work / "apt-mirror", options.apt_mirror)
        if "https:" in address:
            secret_files["ca"] = catalog.sources.authorities
    if lock.system and not lock.system.certificates:  # Ubuntu's snapshots are served over TLS.
        secret_files["ca"] = catalog.sources.authorities
    folders = {stage: work / stage for stage in stages}
    if lock.conda:
        folders["conda"] = unpacked_parts(lock.conda, catalog)
    return buildkit.Request(
        folder,
        folders,
        arguments,
        secret_files,
        options.network,
        options.no_cache,
        lock.arch or X86,
    )


def unpacked_parts(packages: Sequence[CondaPackage], catalog: Catalog) -> Path:
    """A folder with one folder for each part."""
    listing = conda.listing(packages)

    def make(folder: Path) -> None:
        with scratch_folder() as work:
            write_text(work / "packages.json", listing)
            for package in packages:
                link_or_copy(fetch(package, catalog), work / package.file)
            arguments = ("unpack", work / "packages.json", work, folder / "parts")
            conda.run_script("unpack the packages of conda-forge", *arguments)

    entry = cache.entry_for("conda", listing, sha256_of(conda.SCRIPT))
    cache.ensure(entry, make, anew=False)
    return entry / "parts"
