"""Where this machine gets wheels: uv's settings, plus three of pip's variables.

Only what says where wheels are, and how to be let in, is read. Settings that would change a
resolution (constraints, pre-releases, dates, a torch backend) never reach uv.
"""

import hashlib
import os
import re
import ssl
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import certifi

from smokehouse.credentials import userinfo_in
from smokehouse.errors import BadInput
from smokehouse.files import cache_folder, write_text


@dataclass(frozen=True)
class Sources:
    mirror: str | None
    no_index: bool
    extras: tuple[str, ...]  # searched before the default, as uv does
    named: Mapping[str, str]  # uv's named indexes; one may stand in for the matrix's of that name
    folders: tuple[str, ...]  # find-links: folders or pages, as URLs
    authorities: Path
    insecure_hosts: tuple[str, ...]
    keyring: bool
    offline: bool

    @property
    def default(self) -> str | None:
        from pypi_simple import PYPI_SIMPLE_ENDPOINT  # slow to import, and a warm audit needs none

        return None if self.no_index else self.mirror or PYPI_SIMPLE_ENDPOINT

    @property
    def indexes(self) -> tuple[str, ...]:
        return (*self.extras, self.default) if self.default else ()

    def local_files(self) -> list[tuple[Path, int]]:
        """Those of the folders and indexes on this machine, each with when it last changed."""
        places = (*self.folders, *self.extras, self.mirror or "")
        urls = [url for url in places if url.startswith("file:")]
        roots = [Path(unquote(urlsplit(url).path)) for url in urls]
        paths = [path for root in roots for path in (root, *root.glob("*"), *root.glob("*/*"))]
        return [(path, path.stat().st_mtime_ns) for path in sorted(paths) if path.exists()]


class _UvSettings:
    """uv's settings files as they apply in one project, the strongest first."""

    def __init__(self, project: Path) -> None:
        self._tables = list(_settings_files(project.absolute()))

    def values(self, key: str) -> list[tuple[Any, Path]]:
        """Each with the folder that its paths start from."""
        return [(table[key], folder) for table, folder in self._tables if key in table]

    def urls(self, key: str) -> list[str]:
        return [_url(item, folder) for items, folder in self.values(key) for item in items]

    def is_on(self, *keys: str) -> bool:
        """The keys are spellings of one switch. A variable wins over a file."""
        variables = ["UV_" + key.upper().replace("-", "_") for key in keys]
        given = [os.environ[name] for name in variables if name in os.environ]
        given += [str(value) for key in keys for value, _ in self.values(key)]
        return bool(given) and given[0].lower() in ("1", "true", "yes", "on", "subprocess")


def _index_entries(settings: _UvSettings) -> list[dict[str, Any]]:
    """Every index that is named, as a table of uv's `[[index]]`, the strongest first."""
    entries: list[dict[str, Any]] = []
    for variable in ("UV_INDEX", "UV_EXTRA_INDEX_URL"):
        entries += map(_entry, os.environ.get(variable, "").split())
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        if text := os.environ.get(variable):
            entries.append(_entry(text) | {"default": True})
    for tables, folder in settings.values("index"):
        entries += [table | {"url": _url(table["url"], folder)} for table in tables]
    entries += [{"url": url} for url in settings.urls("extra-index-url")]
    for place, folder in settings.values("index-url"):
        entries.append({"url": _url(place, folder), "default": True})
    return entries


def read_sources(project: Path) -> Sources:
    env, settings = os.environ, _UvSettings(project)
    entries = _index_entries(settings)
    named = {entry["name"]: entry["url"] for entry in reversed(entries) if entry.get("name")}

    searched = [entry for entry in entries if not entry.get("explicit")]
    flat = [entry["url"] for entry in searched if entry.get("format") == "flat"]
    indexes = [entry for entry in searched if entry["url"] not in flat]
    defaults = [entry["url"] for entry in indexes if entry.get("default")]
    extras = [entry["url"] for entry in indexes if not entry.get("default")]

    links = [*env.get("UV_FIND_LINKS", "").split(","), *env.get("PIP_FIND_LINKS", "").split()]
    folders = [_url(link, Path()) for link in links if link]
    insecure = [host for hosts, _ in settings.values("allow-insecure-host") for host in hosts]
    return Sources(
        mirror=next(iter(defaults), None),
        no_index=settings.is_on("no-index"),
        extras=tuple(dict.fromkeys(extras)),
        named=named,
        folders=(*folders, *settings.urls("find-links"), *flat),
        authorities=_authorities(system=settings.is_on("system-certs", "native-tls")),
        insecure_hosts=(*env.get("UV_INSECURE_HOST", "").split(), *insecure),
        keyring=settings.is_on("keyring-provider"),
        offline=settings.is_on("offline"),
    )


def _url(place: str, folder: Path) -> str:
    if re.search(r"[/?#\[\]]", userinfo_in(place)):  # A client would take part of it for the host.
        fix = "write / as %2F, ? as %3F and # as %23; or keep the password in ~/.netrc."
        raise BadInput(f"the password for {place} has a character that must be escaped.", fix)
    return place if "://" in place else (folder / Path(place).expanduser()).absolute().as_uri()


def _entry(text: str) -> dict[str, Any]:
    name, equals, url = text.partition("=")
    if equals and "/" not in name:
        return {"name": name, "url": _url(url, Path())}
    return {"url": _url(text, Path())}


def _settings_files(project: Path) -> Iterator[tuple[dict[str, Any], Path]]:
    """uv's tables, the strongest first, each with the folder that its paths start from."""
    env = os.environ
    if chosen := env.get("UV_CONFIG_FILE"):
        paths = [Path(chosen)]
    elif env.get("UV_NO_CONFIG", "0").lower() not in ("", "0", "false"):
        paths = []
    else:
        names = ("uv.toml", "pyproject.toml")
        near = (folder / name for folder in (project, *project.parents) for name in names)
        system = [*env.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":"), "/etc"]
        paths = [
            *_first_with_settings(near),
            Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config", "uv/uv.toml"),
            *_first_with_settings(Path(folder, "uv/uv.toml") for folder in system),
        ]
    for path in paths:
        if (table := _uv_table(path)) is not None:
            yield table.get("pip", {}), path.parent
            yield table, path.parent


def _first_with_settings(paths: Iterator[Path]) -> list[Path]:
    return next(([path] for path in paths if _uv_table(path) is not None), [])


def _uv_table(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise BadInput(f"{error}.", "mend uv's settings, or set UV_NO_CONFIG=1.", path) from None
    table: dict[str, Any] | None = data
    if path.name == "pyproject.toml":
        table = data.get("tool", {}).get("uv")
    if not all(isinstance(e, dict) and "url" in e for e in (table or {}).get("index", [])):
        raise BadInput("an index has no `url`.", "write each as an [[index]] with a url.", path)
    return table


def _authorities(system: bool) -> Path:
    """One bundle for uv and for our own downloads, so that both trust the same servers."""
    chosen = {name: os.environ.get(name) for name in ("SSL_CERT_FILE", "PIP_CERT")}
    for name, file in chosen.items():
        if file and not Path(file).is_file():
            fix = f"correct or unset {name}."
            raise BadInput(f"{name} names {file}, which is not a file.", fix)
    files = [chosen["SSL_CERT_FILE"] or certifi.where(), chosen["PIP_CERT"]]
    if system:
        files.append(ssl.get_default_verify_paths().cafile)
    paths = [Path(file) for file in dict.fromkeys(files) if file]
    if len(paths) == 1:
        return paths[0].absolute()
    texts = (path.read_text(encoding="ascii", errors="ignore") for path in paths)
    certificates = re.findall(r"(?s)-----BEGIN CERT.*?END CERTIFICATE-----", "".join(texts))
    text = "\n".join(dict.fromkeys(certificates))
    bundle = cache_folder() / "authorities" / f"{hashlib.sha256(text.encode()).hexdigest()}.pem"
    if not bundle.exists():
        write_text(bundle, text)
    return bundle
