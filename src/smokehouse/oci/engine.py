"""The Docker engine, through the SDK. Nothing here needs it to be on this machine."""

import contextlib
import io
import sys
import tarfile
import threading
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import APIError, DockerException, ImageNotFound
from docker.models.containers import Container as DockerContainer
from docker.types import DeviceRequest, LogConfig, Mount

from smokehouse.errors import Unavailable
from smokehouse.files import replacing
from smokehouse.hardware.targets import OCI_ARCHES, find_arch
from smokehouse.oci.layout import Image
from smokehouse.parallel import if_killed
from smokehouse.verbose import cache_hit

CONTAINER_LABEL = "io.smokehouse.probe"
EMULATE = "use a machine with that processor, or install qemu-user-static where the engine runs."
_SYSTEM_CONTAINERD = "/run/containerd/containerd.sock"
_PATIENCE = 3600  # seconds; an engine unpacks a large image before it answers
_REMOVE = (
    "import docker, sys\n"
    "docker.from_env(use_ssh_client=True).api.remove_container(sys.argv[1], force=True, v=True)"
)


class NoEngine(Unavailable):
    pass


class NotStarted(Unavailable):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the engine could not start a container: {reason}", "check its log.")
        self.reason = reason


@dataclass(frozen=True)
class Container:
    image_id: str
    command: Sequence[str]
    volumes: Sequence[str]
    user: str | None = None  # None for the image's
    gpus: Sequence[str] | None = None  # an empty list means all
    binds: Mapping[str, Path] = field(default_factory=dict)  # read-only, by their place inside
    # By volume, an archive that fills it first, if it exists, and that takes its files afterwards.
    kept: Mapping[str, Path] = field(default_factory=dict)


@contextlib.contextmanager
def _asking_to(activity: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, requests.RequestException) as error:
        reason = getattr(error, "explanation", None) or error
        fix = "check the engine's log and its free disk, and try again."
        raise Unavailable(f"the engine could not {activity}: {reason}", fix) from None


class Engine:
    def __init__(self) -> None:
        try:
            self._client = docker.from_env(timeout=20, use_ssh_client=True)
            self.version = str(self._client.version()["Version"])
        except (DockerException, requests.RequestException) as error:
            message, fix = "no Docker engine answers.", "start Docker, or set DOCKER_HOST."
            if "Permission denied" in str(error):
                message, fix = "this user may not use Docker's engine.", "join the group `docker`."
            raise NoEngine(message, fix) from None
        self._client.api.timeout = _PATIENCE
        self._running: set[DockerContainer] = set()
        self._is_ending = False

    @cached_property
    def _info(self) -> dict[str, Any]:
        with _asking_to("describe itself"):
            return dict(self._client.info())

    @property
    def has_containerd_store(self) -> bool:
        return "io.containerd.snapshotter" in str(self._info.get("DriverStatus"))

    @property
    def arch(self) -> str | None:
        return find_arch(self._info["Architecture"])

    @property
    def cores(self) -> int:
        return int(self._info["NCPU"])

    @property
    def memory(self) -> int:
        return int(self._info["MemTotal"])

    @property
    def is_local(self) -> bool:
        return bool(self._client.api.base_url == "http+docker://localhost")

    @property
    def data_folder(self) -> Path | None:
        """Where the engine keeps images, if that is on this machine."""
        folder = Path(self._info["DockerRootDir"])
        if self.has_containerd_store and self._uses_system_containerd:
            folder = containerd_root(Path("/etc/containerd/config.toml"))
        return folder if self.is_local and folder.exists() else None

    @property
    def _uses_system_containerd(self) -> bool:
        """Or else it runs one of its own, under its own folder. Docker 27 began to say which."""
        if said := self._info.get("Containerd"):
            return bool(said.get("Address") == _SYSTEM_CONTAINERD)
        return Path(_SYSTEM_CONTAINERD).exists()

    def image_id(self, reference: str) -> str | None:
        with _asking_to(f"look for {reference}"):
            try:
                return str(self._client.api.inspect_image(reference)["Id"])
            except ImageNotFound:
                return None

    def id_of(self, digest: str, config_digest: str) -> str | None:
        """A containerd store knows an image by its manifest, and overlay2 by its configuration."""
        return self.image_id(digest) or self.image_id(config_digest)

    def pull(self, reference: str, arch: str) -> str:
        """The SDK's own `pull` ignores the stream's errors, and would give an older image."""
        with _asking_to(f"pull {reference}"):
            platform = f"linux/{OCI_ARCHES[arch]}"
            stream = self._client.api.pull(reference, platform=platform, stream=True, decode=True)
            for message in stream:
                if "error" in message:
                    raise DockerException(message["error"])
            return str(self._client.api.inspect_image(reference)["Id"])

    def arch_of(self, image_id: str) -> str | None:
        with _asking_to(f"inspect {image_id}"):
            return find_arch(self._client.api.inspect_image(image_id)["Architecture"])

    def require_running(self, image_id: str) -> None:
        """An image for another processor runs only if the engine's kernel has an emulator."""
        if (arch := self.arch_of(image_id)) == self.arch:
            return
        trial = Container(image_id, ["sh", "-c", "echo $((6 * 7))"], ("/smokehouse",))
        with contextlib.suppress(NotStarted):
            if b"".join(self.run(trial, {}, 120)).strip() == b"42":
                return
        raise Unavailable(f"this engine cannot run programs for {arch}.", EMULATE)

    def tag(self, image_id: str, name: str) -> None:
        with _asking_to(f"tag {name}"):
            repository, _, tag = name.rpartition(":")
            self._client.api.tag(image_id, repository, tag)

    def load(
        self, image: Image, name: str, advance: Callable[[int], None], without: Sequence[str] = ()
    ) -> str:
        """Returns the engine's name for it."""

        def counted() -> Iterator[bytes]:
            for chunk in image.archive(name, without):
                advance(len(chunk))
                yield chunk

        with _asking_to(f"load {name}"):
            for message in self._client.api.load_image(counted()) or ():
                # A containerd store reports a failed unpacking as plain progress.
                if "error" in message or "Error unpacking" in message.get("stream", ""):
                    raise DockerException(message.get("error") or message["stream"])
        if (image_id := self.image_id(name)) not in (image.digest, image.config_digest):
            message = f"the engine does not hold {image.digest} after loading it."
            raise Unavailable(message, "check the engine's log and its free disk.")
        return str(image_id)

    def _setting(self, image_id: str, name: str) -> list[str]:
        with _asking_to(f"inspect {image_id}"):
            return list(self._client.api.inspect_image(image_id)["Config"].get(name) or [])

    def entrypoint(self, image_id: str) -> list[str]:
        return self._setting(image_id, "Entrypoint")

    def variables_of(self, image_id: str) -> dict[str, str]:
        return dict(line.partition("=")[::2] for line in self._setting(image_id, "Env"))

    @contextlib.contextmanager
    def _container(self, wanted: Container) -> Iterator[DockerContainer]:
        """It is removed whatever happens."""
        container = self._create(wanted)
        self._running.add(container)
        with if_killed(sys.executable, "-c", _REMOVE, container.id):
            try:
                yield container
            finally:
                _remove(container)
                self._running.discard(container)

    @contextlib.contextmanager
    def files_of(self, image_id: str, folder: str) -> Iterator[tarfile.TarFile]:
        """As a stream. Nothing in the image is run."""
        wanted = Container(image_id, ["true"], ("/smokehouse",))
        with _asking_to(f"copy {folder}"), self._container(wanted) as container:
            stream = _Stream(container.get_archive(folder)[0])
            with tarfile.open(fileobj=io.BufferedReader(stream), mode="r|") as archive:
                yield archive

    def run(self, wanted: Container, files: Mapping[str, bytes], seconds: float) -> Iterator[bytes]:
        """The output of a command, run with no network on a read-only root.

        `files` are copied into the first volume.
        """
        with _asking_to("run a container"), self._container(wanted) as container:
            watchdog = threading.Timer(seconds, _remove, [container])
            try:
                if self._is_ending:
                    return
                container.put_archive(wanted.volumes[0], _archive(files))
                for volume, archive in wanted.kept.items():
                    container.put_archive(volume, _archive({"home/": b""}))
                    _restore(container, volume, archive)
                try:
                    container.start()
                except APIError as error:
                    raise NotStarted(str(error.explanation)) from None
                watchdog.start()
                yield from container.logs(stream=True, follow=True)
                for volume, archive in wanted.kept.items():
                    _keep(container, volume, archive)
            finally:
                watchdog.cancel()
                if watchdog.is_alive():
                    watchdog.join()

    def end_runs(self) -> None:
        """Those of other threads, and any that they are about to start."""
        self._is_ending = True
        for container in list(self._running):
            _remove(container)

    def _create(self, wanted: Container) -> DockerContainer:
        mounts = [Mount(folder, None) for folder in wanted.volumes]
        for place, path in wanted.binds.items():
            mounts.append(Mount(place, str(path), "bind", read_only=True))
        cards = {"device_ids": list(wanted.gpus)} if wanted.gpus else {"count": -1}
        request = DeviceRequest(capabilities=[["gpu"]], **cards)
        create = partial(
            self._client.containers.create,
            wanted.image_id,
            entrypoint=list(wanted.command),
            command=[],
            user=wanted.user,
            working_dir=wanted.volumes[0],
            network_mode="none",
            read_only=True,
            shm_size="4g",  # a limit, not a reservation
            mounts=mounts,
            device_requests=[] if wanted.gpus is None else [request],
            # Where NVIDIA's runtime is the default, the image's own setting would attach all.
            environment={"NVIDIA_VISIBLE_DEVICES": "void"} if wanted.gpus is None else {},
            labels={CONTAINER_LABEL: "1"},
            log_config=LogConfig(type="json-file"),  # the engine's default may be unreadable
        )
        try:
            return create()
        except APIError as error:
            if "parent snapshot" not in str(error.explanation):
                raise
        # An image that replaced one with the same layers only borrows their unpacked files, and a
        # containerd store may collect those just now. Asked again, the engine unpacks them anew.
        return create()


def containerd_root(settings: Path) -> Path:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return Path(tomllib.loads(settings.read_text(encoding="utf-8"))["root"])
    return Path("/var/lib/containerd")


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = iter(chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _remove(container: DockerContainer) -> None:
    try:
        container.remove(force=True, v=True)
    except APIError as error:
        if error.status_code not in (404, 409):  # It is gone, or going.
            raise


def _restore(container: DockerContainer, volume: str, archive: Path) -> None:
    if archive.is_file():
        cache_hit(f"the files of {volume}, in {archive.name}")
        with archive.open("rb") as stream:
            container.put_archive(volume, stream)


def _keep(container: DockerContainer, volume: str, archive: Path) -> None:
    """It only saves time, so a full disk or a container that is gone must not cost the result."""
    with contextlib.suppress(APIError, OSError), replacing(archive) as draft, draft.open("wb") as f:
        f.writelines(container.get_archive(f"{volume}/.")[0])


def _archive(files: Mapping[str, bytes]) -> bytes:
    """A name that ends in a slash is a folder that any user can write to."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            if name.endswith("/"):
                member.type, member.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
