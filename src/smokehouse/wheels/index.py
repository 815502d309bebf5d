"""Find a package's files, in folders and on indexes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests
from packaging.utils import (
    InvalidSdistFilename,
    InvalidWheelFilename,
    parse_sdist_filename,
    parse_wheel_filename,
)
from packaging.version import InvalidVersion, Version

from smokehouse.errors import Unavailable
from smokehouse.matrix.stack import Stack
from smokehouse.wheels import conda
from smokehouse.wheels.session import IndexSession, unreachable
from smokehouse.wheels.sources import Sources
from smokehouse.wheels.wheel import SDIST_SUFFIX, CondaPackage, Download

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage, ProjectPage


_ARCHIVE = re.compile(r"\.(whl|tar\.\w+|tgz|zip|egg)$")


@dataclass(frozen=True)
class Offer:
    file: str
    version: Version
    url: str
    sha256: str | None = None
    uploaded: datetime | None = None
    yanked: bool = False
    requires_python: str = ""
    size: int | None = None


def local_path(url: str) -> Path | None:
    return Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None


def _name_and_version(file: str) -> tuple[str, Version] | None:
    try:
        if file.endswith(SDIST_SUFFIX):
            return parse_sdist_filename(file)
        return parse_wheel_filename(file)[:2]
    except (InvalidWheelFilename, InvalidSdistFilename, InvalidVersion):
        return None


def _is_of_an_index(page: "ProjectPage", text: str) -> bool:
    """A proxy's page comes with the status 200 too. It lists no file, and is not simply empty."""
    if page.repository_version or any(_ARCHIVE.search(link.filename) for link in page.packages):
        return True
    words = re.sub(r"<[^>]*>", " ", text)
    return not re.sub(r"Links for \S+", "", words).strip()


class Catalog:
    """The wheels that one stack can reach from this machine."""

    def __init__(self, stack: Stack, sources: Sources) -> None:
        self.sources, self.arch = sources, stack.arch
        # The address of each of the stack's own indexes, and the index that a package is tied to.
        self.named = {name: sources.named.get(name, own.url) for name, own in stack.indexes.items()}
        self.tied = {
            package: name for name, own in stack.indexes.items() for package in own.packages
        }
        self.verified: set[str] = set()  # the files of the store that were hashed in this run
        self._pinned_files = {pin.file: pin for pin in (*stack.pins, *stack.overrides) if pin.file}
        self.resolved: dict[str, str] = {}  # addresses that uv has just found, by file name
        self._copies = stack.folder / "local"  # The wheels that were built when it was locked.
        self._pages: dict[str, list[tuple[str, Offer]]] = {}

    @cached_property
    def session(self) -> IndexSession:
        return IndexSession(self.sources, self.named)

    def in_folders(self, package: str, suffix: str = ".whl") -> list[Offer]:
        return [o for url in self.sources.folders for o in self._offers(url, package, suffix)]

    def on_indexes(self, package: str, suffix: str = ".whl") -> list[Offer]:
        """As in uv, the first index that has a package is the only one asked for it."""
        by_index = (self._offers(page, package, suffix) for page in self._pages_of(package))
        return next(filter(None, by_index), [])

    def anywhere(self, package: str, suffix: str = ".whl") -> list[Offer]:
        return self.in_folders(package, suffix) + self.on_indexes(package, suffix)

    def addresses(self, wanted: Download) -> Iterator[str]:
        """Each place that claims to have this file, the nearest first. The hash will decide."""
        name, file = wanted.name, wanted.file
        if isinstance(wanted, CondaPackage):
            yield f"{conda.channel()}/{wanted.subdir}/{file}"
            return
        if (copy := self._copies / file).is_file():
            yield copy.absolute().as_uri()
        pin = self._pinned_files.get(file)
        if pin and pin.path and pin.path.is_file():
            yield pin.path.absolute().as_uri()
        if file in self.resolved:
            yield self.resolved[file]
            return
        yield from (offer.url for offer in self.in_folders(name, file) if offer.file == file)
        if pin:
            yield from filter(None, [pin.url])
            return
        trouble = None
        for page in self._pages_of(name):
            try:
                offers = self._offers(page, name, file)
            except Unavailable as error:  # Another index may have the same bytes.
                trouble = trouble or error
                continue
            yield from (offer.url for offer in offers if offer.file == file)
        if trouble:
            raise trouble

    def _pages_of(self, package: str) -> list[str]:
        tied = self.tied.get(package)
        indexes = [self.named[tied]] if tied else self.sources.indexes
        return [f"{index.rstrip('/')}/{package}/" for index in indexes]

    def _offers(self, url: str, package: str, suffix: str) -> list[Offer]:
        if url not in self._pages:
            self._pages[url] = list(self._read_page(url, package))
        return [o for name, o in self._pages[url] if name == package and o.file.endswith(suffix)]

    def _read_page(self, url: str, package: str) -> Iterator[tuple[str, Offer]]:
        path = local_path(url)
        if path and path.is_dir():
            for file in sorted(path.iterdir()):
                if known := _name_and_version(file.name):
                    yield known[0], Offer(file.name, known[1], file.as_uri())
        for link in self._links(url, package):
            if known := _name_and_version(link.filename):
                details = (link.digests.get("sha256"), link.upload_time, link.is_yanked)
                more = (link.requires_python or "", link.size)
                yield known[0], Offer(link.filename, known[1], link.url, *details, *more)

    def _means_absent(self, response: requests.Response) -> bool:
        """PyTorch's indexes are S3 buckets, which answer 403 for what they lack.

        Any other 403 may be a proxy that bars one project. A bucket that bars us bars its top too.
        """
        if response.status_code != 403 or b"<Code>AccessDenied</Code>" not in response.content:
            return False
        return self.session.get(response.url.rstrip("/").rpartition("/")[0] + "/").ok

    def _links(self, url: str, package: str) -> list["DistributionPackage"]:
        from pypi_simple import (  # slow to import, and a warm audit reads no page
            ACCEPT_JSON_PREFERRED,
            ProjectPage,
            UnsupportedContentTypeError,
            UnsupportedRepoVersionError,
        )

        if path := local_path(url):
            page = path / "index.html" if path.is_dir() else path
            if not page.is_file():
                return []
            return ProjectPage.from_html(package, page.read_bytes(), page.as_uri()).packages
        try:
            response = self.session.get(url, headers={"Accept": ACCEPT_JSON_PREFERRED})
            if response.status_code == 404 or self._means_absent(response):
                return []
            response.raise_for_status()
            listed = ProjectPage.from_response(response, package)
            if not _is_of_an_index(listed, response.text):
                raise ValueError(url)
            return listed.packages
        except requests.RequestException as error:
            raise unreachable(f"list {package}", error) from None
        except (ValueError, UnsupportedContentTypeError, UnsupportedRepoVersionError):
            fix = "check the index's address, which usually ends in /simple, and any proxy."
            raise Unavailable(f"{url} is not a page of a package index.", fix) from None
