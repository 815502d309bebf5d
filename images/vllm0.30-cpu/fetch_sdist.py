"""fetch_sdist.py PACKAGE FILE FOLDER: download an sdist from wherever pip is told to look.

`pip download` would run its setup.py, so pip is only asked where it looks. The caller checks the
hash in the same step, or BuildKit would keep a wrong download.
"""

from __future__ import annotations

import ast
import base64
import html
import netrc
import os
import re
import shutil
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.error import URLError
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import Request, urlopen


def ask_pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", *arguments]
    return subprocess.check_output(command, env={**os.environ, "COLUMNS": "1000"}, text=True)


def pip_settings() -> dict[str, str]:
    """A variable wins over the command's section, and that over the global one."""
    listed = dict(line.split("=", 1) for line in ask_pip("config", "list").splitlines())
    default = re.findall(r"\(default (http\S+?)\)", ask_pip("download", "--help"))
    settings = {"index-url": " ".join(default[:1])}
    for section in ("global.", "download.", ":env:."):
        for key in (key for key in listed if key.startswith(section)):
            settings[key[len(section) :]] = ast.literal_eval(listed[key])
    return settings


def opened(address: str, page: str, authorities: str | None) -> IO[bytes]:
    """A password in the page's address is for that host alone."""
    parts, of_page = urlsplit(address), urlsplit(page)
    request = Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
    login = None
    with suppress(FileNotFoundError):
        if saved := netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or ""):
            login = f"{saved[0]}:{saved[2]}"
    if of_page.username and of_page.hostname == parts.hostname:
        login = unquote(f"{of_page.username}:{of_page.password or ''}")
    if login:
        encoded = base64.b64encode(login.encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    response: IO[bytes] = urlopen(request, context=ssl.create_default_context(cafile=authorities))
    return response


def addresses(package: str, file: str, settings: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each with the page that links to it."""
    indexes = f"{settings['index-url']} {settings.get('extra-index-url', '')}".split()
    pages = [f"{index.rstrip('/')}/{package}/" for index in indexes]
    for page in (*settings.get("find-links", "").split(), *pages):
        if Path(page, file).is_file():
            yield Path(page, file).absolute().as_uri(), page
        with suppress(URLError, ValueError), opened(page, page, settings.get("cert")) as response:
            links = re.findall(r"""href=["']([^"']+)""", response.read().decode(errors="replace"))
            for link in map(html.unescape, links):
                if unquote(urlsplit(link).path).rpartition("/")[2] == file:
                    yield urljoin(page, link), page


def main(package: str, file: str, folder: str) -> None:
    settings = pip_settings()
    if not (found := next(addresses(package, file, settings), None)):
        sys.exit(f"no index in reach has {file}")
    with opened(*found, settings.get("cert")) as response, Path(folder, file).open("wb") as output:
        shutil.copyfileobj(response, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
