"""The few calls of the distribution API that we need, with the user's Docker credentials."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

import docker.auth
import requests
from docker.errors import DockerException
from requests.utils import parse_dict_header

from smokehouse.errors import BadInput, Unavailable
from smokehouse.files import CHUNK, replacing, sha256_of
from smokehouse.oci.layout import MANIFEST_TYPE, Descriptor, Image
from smokehouse.parallel import in_threads
from smokehouse.reference import Reference

_HUB = ("docker.io", "index.docker.io")
_HUB_API = "registry-1.docker.io"
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ACCEPT = {"Accept": ", ".join(_MANIFEST_TYPES)}
_TIMEOUT = (15, 300)
_PARALLEL = 4


class Manifest(NamedTuple):
    data: bytes
    media_type: str

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(self.data).hexdigest()}"


class Identity(NamedTuple):
    """The digests by which an engine may know one image."""

    digest: str
    config_digest: str
    listed_in: str  # the list that it was found in, or else its own digest


class Repository:
    def __init__(self, reference: Reference) -> None:
        self.host = reference.host or _HUB[0]
        on_hub = self.host in _HUB
        library = "library/" if on_hub and "/" not in reference.repository else ""
        # Like Docker, speak plain HTTP to loopback and to nothing else.
        is_loopback = self.host.partition(":")[0] in ("localhost", "127.0.0.1")
        server = f"{'http' if is_loopback else 'https'}://{_HUB_API if on_hub else self.host}"
        self._url = f"{server}/v2/{library}{reference.repository}/"
        self._session = requests.Session()
        self._authorization: str | None = None

    def manifest(self, name: str) -> Manifest | None:
        """By tag or by digest."""
        response = self._call("GET", f"manifests/{name}", headers=_ACCEPT, allow=(404,))
        if response.status_code == 404:
            return None
        manifest = Manifest(response.content, response.headers.get("Content-Type", MANIFEST_TYPE))
        if name.startswith("sha256:") and manifest.digest != name:
            raise self._other_bytes(name)
        return manifest

    def digest_of(self, tag: str) -> str:
        if not (manifest := self.manifest(tag)):
            raise BadInput(f"{self._url} has no tag `{tag}`.", "correct the image's name.")
        return manifest.digest

    def tags(self) -> list[str]:
        tags: list[str] = []
        page: str | None = "tags/list?n=1000"
        while page:
            response = self._call("GET", page, allow=(404,))
            tags += self._parsed(response).get("tags") or [] if response.ok else []
            page = response.links.get("next", {}).get("url")
        return tags

    def put_manifest(self, name: str, manifest: Manifest) -> None:
        headers = {"Content-Type": manifest.media_type}
        self._call("PUT", f"manifests/{name}", data=manifest.data, headers=headers)

    def put_blob(self, digest: str, content: Path | bytes) -> bool:
        """Returns whether the registry lacked it."""
        if self._call("HEAD", f"blobs/{digest}", allow=(404,)).ok:
            return False
        started = self._call("POST", "blobs/uploads/")
        self._call(
            "PUT",
            urljoin(started.url, started.headers["Location"]),
            params={"digest": digest},
            headers={"Content-Type": "application/octet-stream"},
            **{"body" if isinstance(content, Path) else "data": content},  # type: ignore[arg-type]
        )
        return True

    def _parsed(self, response: requests.Response) -> dict[str, Any]:
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise Unavailable(
                f"{response.url} is not a registry's answer.", "check its name."
            ) from None

    def config_of(self, digest: str) -> dict[str, Any]:
        manifest = self._parsed(self._call("GET", f"manifests/{digest}", headers=_ACCEPT))
        if "config" not in manifest:
            raise BadInput(f"{digest} is a list of images.", "name the digest of the amd64 image.")
        return self._parsed(self._call("GET", f"blobs/{manifest['config']['digest']}"))

    def download_blob(self, digest: str, path: Path) -> None:
        with (
            self._call("GET", f"blobs/{digest}", stream=True) as response,
            replacing(path) as draft,
        ):
            try:
                with draft.open("wb") as output:
                    output.writelines(response.iter_content(CHUNK))
            except requests.RequestException as error:
                message = f"the registry {self.host} broke off: {error}"
                raise Unavailable(message, "try again.") from None
            if f"sha256:{sha256_of(draft)}" != digest:
                raise self._other_bytes(digest)

    def _other_bytes(self, digest: str) -> Unavailable:
        message = f"the registry {self.host} gives other bytes for {digest}."
        return Unavailable(message, "check the registry, and any proxy before it.")

    def layers_of(self, digest: str) -> list[str]:
        manifest = self._parsed(self._call("GET", f"manifests/{digest}", headers=_ACCEPT))
        return [layer["digest"] for layer in manifest["layers"]]

    def image_at(self, name: str) -> Identity | None:
        """The x86-64 Linux image that a tag or a digest names, alone or in a list of images."""
        if not (named := self.manifest(name)):
            return None
        try:
            document, digest = json.loads(named.data), named.digest
            for entry in document.get("manifests", []):
                if entry.get("platform", {}).get("architecture") == "amd64":
                    image = self.manifest(digest := entry["digest"])
                    document = json.loads(image.data) if image else {}
                    break
            return Identity(digest, document["config"]["digest"], named.digest)
        except (ValueError, KeyError):
            return None

    def push(self, image: Image, tag: str, advance: Callable[[int], None]) -> int:
        """Returns how many bytes the registry lacked."""

        def upload(part: Descriptor) -> int:
            is_new = self.put_blob(part["digest"], image.blob(part))
            advance(part["size"])
            return int(part["size"]) if is_new else 0

        first, *others = image.parts
        sent = upload(first)  # alone, so that one login serves all
        sent += sum(in_threads(upload, sorted(others, key=lambda part: -part["size"]), _PARALLEL))
        data = image.blob(image.descriptor).read_bytes()
        self.put_manifest(tag, Manifest(data, image.descriptor["mediaType"]))
        return sent

    def _call(
        self, method: str, path: str, allow: tuple[int, ...] = (), **options: Any
    ) -> requests.Response:
        url = urljoin(self._url, path)
        try:
            response = self._send(method, url, **options)
            if response.status_code == 401:
                self._log_in(response.headers.get("WWW-Authenticate", ""))
                response = self._send(method, url, **options)
            if response.status_code not in allow:
                response.raise_for_status()
        except (requests.RequestException, DockerException) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            fix = "check that the registry can be reached, and try again."
            if status in (401, 403):
                fix = f"check the repository's name, and run `docker login {self.host}`."
            raise Unavailable(f"the registry {self.host} failed: {error}", fix) from None
        return response

    def _send(
        self, method: str, url: str, body: Path | None = None, **options: Any
    ) -> requests.Response:
        if self._authorization and urlsplit(url).netloc == urlsplit(self._url).netloc:
            options["auth"] = self._authorize
        if body is None:
            return self._session.request(method, url, timeout=_TIMEOUT, **options)
        with body.open("rb") as stream:
            return self._session.request(method, url, data=stream, timeout=_TIMEOUT, **options)

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = self._authorization or ""
        return request

    def _log_in(self, challenge: str) -> None:
        saved = docker.auth.load_config().resolve_authconfig(self.host) or {}
        entry = {key.lower(): value for key, value in saved.items()}
        login = (entry["username"], entry["password"]) if entry.get("username") else None
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() == "bearer":
            fields = parse_dict_header(rest)
            realm = fields.pop("realm", None) or ""
            if refresh_token := entry.get("identitytoken"):
                fields |= {"grant_type": "refresh_token", "refresh_token": refresh_token}
                answer = self._session.post(realm, data=fields, timeout=_TIMEOUT)
            else:
                answer = self._session.get(realm, params=fields, auth=login, timeout=_TIMEOUT)
            answer.raise_for_status()
            tokens = answer.json()
            self._authorization = f"Bearer {tokens.get('token') or tokens.get('access_token')}"
        elif login:
            signed = requests.Request("GET", self._url, auth=login).prepare()
            self._authorization = str(signed.headers["Authorization"])
