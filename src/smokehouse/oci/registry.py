"""The few calls of the distribution API that we need, with the user's Docker credentials.

A release turns on whether a tag is absent or the registry is down. crane exits with 1 for both,
and oras-py raises one ValueError for both. Neither waits as `Retry-After` asks, or reads Docker's
certs.d. So these calls are our own.
"""

import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

import docker.auth
import requests
import urllib3
from docker.errors import DockerException
from requests.utils import parse_dict_header

from smokehouse import actions
from smokehouse.errors import BadInput, Unavailable
from smokehouse.files import CHUNK, replacing, sha256_of
from smokehouse.hardware.targets import OCI_ARCHES, find_arch
from smokehouse.oci.layout import INDEX_TYPE, MANIFEST_TYPE, Descriptor, Image, index_of
from smokehouse.oci.trust import RegistryTrust
from smokehouse.parallel import in_threads
from smokehouse.reference import Reference
from smokehouse.wheels.session import retries

_HUB = ("docker.io", "index.docker.io")
_HUB_API = "registry-1.docker.io"
_MANIFEST_TYPES = (
    INDEX_TYPE,
    MANIFEST_TYPE,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ACCEPT = {"Accept": ", ".join(_MANIFEST_TYPES)}
_TIMEOUT = (15, 300)
_UPLOAD_TIMEOUT = 300  # The first of two timeouts would also limit each write.
_PARALLEL = 4
_WRAPPERS = (requests.ConnectionError, urllib3.exceptions.HTTPError)
_NO_SUCH_API = (400, 404, 405, 406)
_LONGEST_WAIT = 300  # seconds. A limit that lasts longer is reported at once.
_LINK_THE_PACKAGE = (
    " A workflow may write a package that was first pushed from a shell only if the two are "
    "linked: set `repository` in the matrix, or give the repository Actions access to the package."
)

EXEMPT_THE_TAGS = "exempt the stack's own tag and its -candidate from immutability. No other moves."
Result = TypeVar("Result")


class Manifest(NamedTuple):
    data: bytes
    media_type: str

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(self.data).hexdigest()}"

    @property
    def config_digest(self) -> str:
        return str(json.loads(self.data)["config"]["digest"])

    @property
    def descriptor(self) -> Descriptor:
        return {"mediaType": self.media_type, "digest": self.digest, "size": len(self.data)}


def joined(images: Mapping[str, Manifest]) -> Manifest:
    """What one tag names for these, by processor: a list of them, or the only one."""
    if len(images) == 1:
        return next(iter(images.values()))
    entries = [
        image.descriptor | {"platform": {"architecture": OCI_ARCHES[arch], "os": "linux"}}
        for arch, image in images.items()
    ]
    return Manifest(index_of(entries).encode(), INDEX_TYPE)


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
        self._session.mount("https://", RegistryTrust(self.host))
        self._name = f"{library}{reference.repository}"
        self._authorization: str | None = None
        self._challenge, self._may_push = "", False

    def manifest(self, name: str) -> Manifest | None:
        """By tag or by digest."""
        response = self._call("GET", f"manifests/{name}", headers=_ACCEPT, allow=(404,))
        if response.status_code == 404:
            return None
        manifest = Manifest(response.content, response.headers.get("Content-Type", MANIFEST_TYPE))
        if name.startswith("sha256:") and manifest.digest != name:
            raise self._other_bytes(name)
        return manifest

    def digest_at(self, name: str) -> str | None:
        """By HEAD, which Docker Hub does not count as a pull."""
        response = self._call("HEAD", f"manifests/{name}", headers=_ACCEPT, allow=(404,))
        if response.status_code == 404:
            return None
        if digest := response.headers.get("Docker-Content-Digest"):
            return digest
        return manifest.digest if (manifest := self.manifest(name)) else None

    def digest_of(self, tag: str) -> str:
        if not (digest := self.digest_at(tag)):
            raise BadInput(f"{self._url} has no tag `{tag}`.", "correct the image's name.")
        return digest

    def referrers(self, digest: str) -> list[Descriptor]:
        """The artifacts whose subject it is. A registry without that API has them under a tag."""
        found: list[Descriptor] = []
        page: str | None = f"referrers/{digest}"
        while page:
            response = self._call("GET", page, allow=() if found else _NO_SUCH_API)
            if not response.ok:
                listing = self.manifest(digest.replace(":", "-"))
                return list(json.loads(listing.data).get("manifests", ())) if listing else []
            found += self._parsed(response).get("manifests") or []
            page = response.links.get("next", {}).get("url")
        return found

    def list_as_referrer(self, artifact: Manifest) -> None:
        """Under that tag, unless the registry lists it by itself."""
        document = json.loads(artifact.data)
        subject = document["subject"]["digest"]
        listed = self.referrers(subject)
        if all(each["digest"] != artifact.digest for each in listed):
            entry = artifact.descriptor | {"artifactType": document["artifactType"]}
            listing = Manifest(index_of([*listed, entry]).encode(), INDEX_TYPE)
            self.put_manifest(subject.replace(":", "-"), listing)

    def tags(self) -> list[str]:
        tags: list[str] = []
        page: str | None = "tags/list?n=1000"
        while page:
            # Only the first page can say that the repository is new.
            response = self._call("GET", page, allow=() if tags else (404,))
            tags += self._parsed(response).get("tags") or [] if response.ok else []
            page = response.links.get("next", {}).get("url")
        return tags

    def put_manifest(self, name: str, manifest: Manifest) -> None:
        headers = {"Content-Type": manifest.media_type}
        self._call("PUT", f"manifests/{name}", data=manifest.data, headers=headers)

    def put_tag(self, tag: str, manifest: Manifest) -> None:
        """Where tags are immutable, even writing the same image again is refused."""
        if self.digest_at(tag) != manifest.digest:
            self.put_manifest(tag, manifest)

    def put_blob(self, digest: str, content: Path | bytes) -> bool:
        """Returns whether the registry lacked it. An upload that is cut starts again."""

        def upload() -> bool:
            if self._call_once("HEAD", f"blobs/{digest}", allow=(404,)).ok:
                return False
            started = self._call_once("POST", "blobs/uploads/")
            self._call_once(
                "PUT",
                urljoin(started.url, started.headers["Location"]),
                params={"digest": digest},
                headers={"Content-Type": "application/octet-stream"},
                **{"body" if isinstance(content, Path) else "data": content},  # type: ignore[arg-type]
            )
            return True

        return self._patiently(upload)

    def check_push(self) -> None:
        """Start an upload, and give it up."""
        started = self._call("POST", "blobs/uploads/")
        with suppress(Unavailable):
            self._call("DELETE", urljoin(started.url, started.headers["Location"]))

    def blob(self, digest: str) -> bytes:
        data = self._call("GET", f"blobs/{digest}").content
        if f"sha256:{hashlib.sha256(data).hexdigest()}" != digest:
            raise self._other_bytes(digest)
        return data

    def holds_intact(self, digest: str, advance: Callable[[int], None]) -> bool:
        def read() -> bool:
            checksum = hashlib.sha256()
            with self._call_once("GET", f"blobs/{digest}", allow=(404,), stream=True) as response:
                for chunk in response.iter_content(CHUNK):
                    checksum.update(chunk)
                    advance(len(chunk))
            return f"sha256:{checksum.hexdigest()}" == digest

        return self._patiently(read)

    def _parsed(self, response: requests.Response) -> dict[str, Any]:
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            fix = "check its name."
            raise Unavailable(f"{response.url} is not a registry's answer.", fix) from None

    def config_of(self, digest: str) -> dict[str, Any]:
        manifest = self._parsed(self._call("GET", f"manifests/{digest}", headers=_ACCEPT))
        if "config" not in manifest:
            raise BadInput(f"{digest} is a list of images.", "name the digest of one of them.")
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

    def image_at(self, name: str, arch: str) -> Identity | None:
        """The image that a tag or a digest names. Of a list, the one for Linux on `arch`."""
        if not (named := self.manifest(name)):
            return None
        try:
            document, digest = json.loads(named.data), named.digest
            for entry in document.get("manifests", []):
                where = {"os": "linux"} | entry.get("platform", {})
                if (where["os"], where.get("architecture")) == ("linux", OCI_ARCHES[arch]):
                    image = self.manifest(digest := entry["digest"])
                    document = json.loads(image.data) if image else {}
                    break
            return Identity(digest, document["config"]["digest"], named.digest)
        except (ValueError, KeyError):
            return None

    def images_at(self, name: str) -> dict[str, Identity]:
        """Each by its processor."""
        found: dict[str, Identity] = {}
        for arch in OCI_ARCHES:
            image = self.image_at(name, arch)
            if image and image.digest == image.listed_in:
                in_oci = self.config_of(image.digest).get("architecture", "amd64")
                return {find_arch(in_oci) or in_oci: image}
            found |= {arch: image} if image else {}
        return found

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
        self.put_tag(tag, Manifest(data, image.descriptor["mediaType"]))
        return sent

    def _call(self, method: str, path: str, **options: Any) -> requests.Response:
        return self._patiently(lambda: self._call_once(method, path, **options))

    def _patiently(self, work: Callable[[], Result]) -> Result:
        """Tries again after a cut connection, a limit of rate or a fault of the server."""
        attempt = 0
        while True:
            try:
                return work()
            except (requests.RequestException, DockerException) as error:
                pause = _asked_to_wait(error) or 4**attempt
                if not _may_pass(error) or attempt >= retries() or pause > _LONGEST_WAIT:
                    raise self._failure(error) from None
            time.sleep(pause)
            attempt += 1

    def _failure(self, error: Exception) -> Unavailable:
        response = getattr(error, "response", None)
        said = _errors_in(response) if response is not None else ""
        fix = "check that the registry can be reached, and try again."
        if isinstance(error, requests.exceptions.SSLError):
            fix = f"put its authority in /etc/docker/certs.d/{self.host}/ca.crt."
        elif re.search(r"(?i)immutab|cannot be overwritten", said):
            fix = EXEMPT_THE_TAGS
        elif getattr(response, "status_code", None) in (401, 403):
            fix = f"check the repository's name, and run `docker login {self.host}`."
            if self.host == actions.own_registry():
                fix += _LINK_THE_PACKAGE
        elif seconds := _asked_to_wait(error):
            fix = f"it limits its rate. Try again in {seconds / 60:.0f} minutes, or log in."
        return Unavailable(f"the registry {self.host} failed: {_root_of(error)}{said}", fix)

    def _call_once(
        self, method: str, path: str, allow: tuple[int, ...] = (), **options: Any
    ) -> requests.Response:
        url, writes = urljoin(self._url, path), method not in ("GET", "HEAD")
        if writes and self._challenge and not self._may_push:
            self._log_in(writes)  # A token for reading would get a 403, and no new challenge.
        response = self._send(method, url, **options)
        if response.status_code == 401:
            self._challenge = response.headers.get("WWW-Authenticate", "")
            self._log_in(writes or self._may_push)
            response = self._send(method, url, **options)
        if response.status_code not in allow:
            response.raise_for_status()
        return response

    def _send(
        self, method: str, url: str, body: Path | None = None, **options: Any
    ) -> requests.Response:
        if self._authorization and urlsplit(url).netloc == urlsplit(self._url).netloc:
            options["auth"] = self._authorize
        if body is None:
            return self._session.request(method, url, timeout=_TIMEOUT, **options)
        with body.open("rb") as stream:
            options |= {"data": stream, "timeout": _UPLOAD_TIMEOUT}
            return self._session.request(method, url, **options)

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = self._authorization or ""
        return request

    def _log_in(self, to_push: bool) -> None:
        saved = docker.auth.load_config().resolve_authconfig(self.host) or {}
        entry = {key.lower(): value for key, value in saved.items()}
        login = (entry["username"], entry["password"]) if entry.get("username") else None
        scheme, _, rest = self._challenge.partition(" ")
        if scheme.lower() == "bearer":
            fields = parse_dict_header(rest)
            realm = fields.pop("realm", None) or ""
            fields["scope"] = f"repository:{self._name}:pull" + (",push" if to_push else "")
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
        self._may_push = to_push


def _root_of(error: BaseException) -> BaseException:
    """requests wraps the system's own words in those of two libraries."""
    while isinstance(error, _WRAPPERS) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


def _asked_to_wait(error: Exception) -> float | None:
    response = getattr(error, "response", None)
    if response is None or not (header := response.headers.get("Retry-After")):
        return None
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(header)
    return None


def _may_pass(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError):
        return error.response.status_code in (408, 429, 500, 502, 503, 504)
    is_refused = "CERTIFICATE" in str(error) or "NameResolutionError" in str(error)
    return isinstance(error, requests.RequestException) and not is_refused


def _errors_in(response: requests.Response) -> str:
    """What the registry says of it, by the distribution specification."""
    with suppress(ValueError, KeyError, TypeError):
        errors = response.json()["errors"]
        return "".join(
            f"\n  {each['code']}: {each.get('message', '')}"[:500] for each in errors[:3]
        )
    return ""
