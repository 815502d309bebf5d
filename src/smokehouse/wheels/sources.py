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

import certifi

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


def read_sources(project: Path) -> Sources:
    env = os.environ
    settings = list(_settings_files(project.absolute()))

    def each(key: str) -> list[tuple[Any, Path]]:
        return [(table[key], folder) for table, folder in settings if key in table]

    def switch(*keys: str) -> bool:
        given = [env[v] for key in keys if (v := "UV_" + key.upper().replace("-", "_")) in env]
        given += [str(value) for key in keys for value, _ in each(key)]
        return bool(given) and given[0].lower() in ("1", "true", "yes", "on", "subprocess")

    def listed(key: str) -> list[str]:
        return [_url(item, folder) for items, folder in each(key) for item in items]

    entries = [_entry(text) for text in env.get("UV_INDEX", "").split()]
    entries += [_entry(text) for text in env.get("UV_EXTRA_INDEX_URL", "").split()]
    entries += [
        _entry(env[variable]) | {"default": True}
        for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
        if env.get(variable)
    ]
    entries += [e | {"url": _url(e["url"], at)} for found, at in each("index") for e in found]
    entries += [{"url": url} for url in listed("extra-index-url")]
    entries += [{"url": _url(url, at), "default": True} for url, at in each("index-url")]
    flat = [e["url"] for e in entries if e.get("format") == "flat" and not e.get("explicit")]
    searched = [e for e in entries if not e.get("explicit") and e["url"] not in flat]
    links = [*env.get("UV_FIND_LINKS", "").split(","), *env.get("PIP_FIND_LINKS", "").split()]
    insecure = [host for hosts, _ in each("allow-insecure-host") for host in hosts]
    return Sources(
        mirror=next((e["url"] for e in searched if e.get("default")), None),
        no_index=switch("no-index"),
        extras=tuple(dict.fromkeys(e["url"] for e in searched if not e.get("default"))),
        named={e["name"]: e["url"] for e in reversed(entries) if e.get("name")},
        folders=(*(_url(link, Path()) for link in links if link), *listed("find-links"), *flat),
        authorities=_authorities(system=switch("system-certs", "native-tls")),
        insecure_hosts=(*env.get("UV_INSECURE_HOST", "").split(), *insecure),
        keyring=switch("keyring-provider"),
        offline=switch("offline"),
    )


def _url(place: str, folder: Path) -> str:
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
        near = (
            f / name for f in (project, *project.parents) for name in ("uv.toml", "pyproject.toml")
        )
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
            raise BadInput(
                f"{name} names {file}, which is not a file.", f"correct or unset {name}."
            )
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
