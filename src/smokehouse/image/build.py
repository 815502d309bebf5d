"""Build one stack from the verified store, for the engine, a layout or a registry."""

import hashlib
import re
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from smokehouse import __version__
from smokehouse.errors import Unavailable, redact
from smokehouse.files import link_or_copy, scratch_folder, sha256_of, write_text
from smokehouse.image.context import Context, current_context
from smokehouse.image.disk import check_disk_for_build
from smokehouse.image.dockerfile import INSTALL
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.oci import buildkit
from smokehouse.oci.engine import Engine
from smokehouse.oci.layout import Image
from smokehouse.oci.registry import Repository
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.results.builds import Build, builds_of, save_build
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch_all, stored_path


@dataclass(frozen=True)
class Options:
    base: str | None = None
    apt_mirror: str | None = None
    network: str | None = None
    no_cache: bool = False
    check_disk: bool = True
    layout: Path | None = None  # keep the image in this OCI layout
    repository: str | None = None  # push it here

    @property
    def loads(self) -> bool:
        return not (self.layout or self.repository)


def local_name(stack: Stack) -> str:
    return f"smokehouse/vllm:{stack.name}"


def staging_tag(stack: Stack, digest: str) -> str:
    return f"staging-{stack.name}-{digest.removeprefix('sha256:')[:12]}"


def id_in_engine(build: Build, engine: Engine) -> str | None:
    """A containerd store knows an image by its manifest, and overlay2 by its configuration."""
    return engine.image_id(build.digest) or engine.image_id(build.config_digest)


def build_image(
    catalog: Catalog, lock: Lock, engine: Engine, options: Options, progress: Progress
) -> Build:
    stack = catalog.stack
    context = current_context(stack, lock)
    inputs = _inputs(context, options, engine)
    if options.loads and not options.no_cache:
        for earlier in builds_of(stack):
            if earlier.inputs == inputs and (image_id := id_in_engine(earlier, engine)):
                engine.tag(image_id, local_name(stack))
                return earlier
    buildkit.check_builder(engine)
    if options.check_disk:
        check_disk_for_build(lock, engine.data_folder, options.loads)
    started = time.monotonic()
    fetch_all(lock.wheels, catalog, progress)
    with scratch_folder() as work:
        with progress.step(f"Building {stack.name}"):
            image = buildkit.build(_request(work, context, catalog, lock, options), work / "layout")
        _deliver(image, stack, engine, options, progress)
        build = Build(
            stack=stack.name,
            digest=image.digest,
            config_digest=image.config_digest,
            size=image.size,
            inputs=inputs,
            lock=lock.checksum,
            base=options.base or lock.base,
            apt_snapshot=lock.apt_snapshot if _uses_snapshot(options) else None,
            overrides=_overrides(options),
            os_packages=_os_packages(image),
            seconds=round(time.monotonic() - started, 1),
        )
    save_build(stack, build)
    return build


def _uses_snapshot(options: Options) -> bool:
    return not options.apt_mirror or "@SNAPSHOTID@" in options.apt_mirror


def _overrides(options: Options) -> dict[str, str]:
    mirrors = ",".join(map(redact, (options.apt_mirror or "").split(",")))
    return {key: value for key, value in (("base", options.base), ("apt-mirror", mirrors)) if value}


def _own_files(context: Context) -> list[Path]:
    """What the user keeps in the folder, for a template to copy."""
    ours = {context.folder / name for name in (*context.texts, *context.local_wheels)}
    return sorted(path for path in context.folder.rglob("*") if path.is_file() and path not in ours)


def _inputs(context: Context, options: Options, engine: Engine) -> str:
    """A checksum of all that shapes the image, by which an earlier build is recognised."""
    parts: list[object] = [__version__, sorted(context.texts.items()), _overrides(options)]
    parts += [(str(p.relative_to(context.folder)), sha256_of(p)) for p in _own_files(context)]
    if options.base and not parse_reference(options.base).digest:
        parts.append(engine.image_id(options.base) or secrets.token_hex())  # a tag may have moved
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _request(
    work: Path, context: Context, catalog: Catalog, lock: Lock, options: Options
) -> buildkit.Request:
    folder, wheels = work / "context", work / "wheels"
    for name, text in context.texts.items():
        write_text(folder / name, text)
    for path in _own_files(context):
        copy = folder / path.relative_to(context.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    for wheel in lock.wheels:
        link_or_copy(stored_path(wheel), wheels / wheel.file)
    arguments = {"BASE": options.base} if options.base else {}
    secret_files = {}
    if options.apt_mirror:
        address = _overrides(options)["apt-mirror"]
        arguments["APT_SOURCE"] = "mirror-" + hashlib.sha256(address.encode()).hexdigest()[:12]
        secret_files["apt-mirror"] = work / "apt-mirror"
        write_text(work / "apt-mirror", options.apt_mirror)
        if "https:" in address:
            secret_files["ca"] = catalog.sources.authorities
    return buildkit.Request(
        folder, {"wheels": wheels}, arguments, secret_files, options.network, options.no_cache
    )


def _deliver(
    image: Image, stack: Stack, engine: Engine, options: Options, progress: Progress
) -> None:
    if options.layout:
        image.copy_to(options.layout, stack.name)
    if options.repository:
        tag = staging_tag(stack, image.digest)
        with progress.step(f"Pushing {options.repository}:{tag}", image.size) as advance:
            Repository(parse_reference(options.repository)).push(image, tag, advance)
    if options.loads:
        with progress.step(f"Loading {local_name(stack)}", image.size) as advance:
            engine.load(image, local_name(stack), advance)
        if engine.image_id(local_name(stack)) not in (image.digest, image.config_digest):
            message = f"the engine does not hold {image.digest} after loading it."
            raise Unavailable(message, "check the engine's log and its free disk.")


def _os_packages(image: Image) -> dict[str, str]:
    status = image.read_file("var/lib/dpkg/status", skip_step=lambda step: INSTALL in step) or b""
    stanzas = status.decode(errors="replace").split("\n\n")
    fields = [dict(re.findall(r"^(\w+): (.*)$", stanza, re.M)) for stanza in stanzas]
    return {
        f["Package"]: f["Version"] for f in fields if f.get("Status", "").endswith(" installed")
    }
