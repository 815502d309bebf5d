"""HTTP for indexes: their credentials, the user's authorities, and retries."""

import functools
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry, create_urllib3_context

from smokehouse import __version__
from smokehouse.errors import BadInput, Unavailable
from smokehouse.parallel import run_child
from smokehouse.wheels.sources import Sources

PARALLEL = 8


def retries() -> int:
    return int(value) if (value := os.environ.get("UV_HTTP_RETRIES", "")).isdigit() else 3


def _timeout() -> int:
    return int(value) if (value := os.environ.get("UV_HTTP_TIMEOUT", "")).isdigit() else 60


def credential_variables(index_name: str) -> tuple[str, str]:
    stem = "UV_INDEX_" + re.sub(r"\W", "_", index_name).upper()
    return f"{stem}_USERNAME", f"{stem}_PASSWORD"


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}/"


def _from_keyring(url: str, user: str) -> str:
    for service in (url, urlsplit(url).hostname or ""):
        done = run_child("keyring", "get", service, user)
        if done.returncode == 0:
            return done.stdout.strip()
    return ""


class _SharedTrust(HTTPAdapter):
    """requests parses the whole bundle of authorities for each connection. This does it once."""

    def __init__(self, authorities: Path, retry: Retry) -> None:
        super().__init__(max_retries=retry, pool_maxsize=4 * PARALLEL)
        self._authorities = authorities

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        context = create_urllib3_context()
        try:
            context.load_verify_locations(self._authorities)
        except ssl.SSLError:
            fix = "let PIP_CERT and SSL_CERT_FILE name files of PEM certificates."
            raise BadInput("no certificate could be read.", fix, self._authorities) from None
        return context

    def build_connection_pool_key_attributes(self, *args: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **options)
        if pool.pop("ca_certs", None) and host["scheme"] == "https":
            pool["ssl_context"] = self._context
        return host, pool

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]
        conn.ca_certs = None


class IndexSession(requests.Session):
    """Sends each index's credentials to that index's server alone. ~/.netrc works as ever."""

    def __init__(self, sources: Sources, named: Mapping[str, str]) -> None:
        super().__init__()
        self.sources = sources
        self.headers["User-Agent"] = f"smokehouse/{__version__}"
        self.cert = os.environ.get("SSL_CLIENT_CERT")
        retry = Retry(
            total=retries(),
            backoff_factor=0.3,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            raise_on_status=False,
        )
        adapter = _SharedTrust(sources.authorities, retry)
        for scheme in ("http://", "https://"):
            self.mount(scheme, adapter)
        self._logins: dict[str, tuple[str, str]] = {}
        for url in (*sources.indexes, *sources.folders, *named.values()):
            parts = urlsplit(url)
            if parts.username:
                self._add_login(url, unquote(parts.username), unquote(parts.password or ""))
        for name, url in (*sources.named.items(), *named.items()):
            user, password = (os.environ.get(v, "") for v in credential_variables(name))
            if user or password:
                self._add_login(url, user, password)

    def _add_login(self, url: str, user: str, password: str) -> None:
        prefix = _origin(url) + urlsplit(url).path.lstrip("/")
        if self.sources.keyring and not password:
            password = _from_keyring(prefix, user)
        self._logins[prefix] = (user, password)

    def _login_for(self, url: str) -> tuple[str, str] | None:
        plain = _origin(url) + urlsplit(url).path.lstrip("/")
        same_server = [prefix for prefix in self._logins if _origin(prefix) == _origin(url)]
        if not same_server:
            return None
        best = max(same_server, key=lambda prefix: (plain.startswith(prefix), len(prefix)))
        return self._logins[best]

    def request(self, method: Any, url: Any, *args: Any, **options: Any) -> requests.Response:
        if self.sources.offline:
            fix = "unset it, or put the wheels in a folder that PIP_FIND_LINKS names."
            raise Unavailable(f"{url} is needed, and UV_OFFLINE is set.", fix)
        parts = urlsplit(url)
        hosts = {host.rpartition("://")[2].strip("/") for host in self.sources.insecure_hosts}
        insecure = hosts & {parts.hostname, f"{parts.hostname}:{parts.port}"}
        options["verify"] = False if insecure else str(self.sources.authorities)
        options["timeout"] = _timeout()
        options["auth"] = self._login_for(url)
        return super().request(method, url, *args, **options)


def network_fix(trouble: str) -> str:
    if re.search(r"\b40[13]\b", trouble):
        return "give the index's credentials: ~/.netrc, or UV_INDEX_<NAME>_USERNAME and _PASSWORD."
    if "certificate" in trouble.lower():
        return "name your certificate authority in PIP_CERT, or set UV_SYSTEM_CERTS=1."
    return "try again; behind a mirror, set UV_DEFAULT_INDEX or PIP_INDEX_URL."


def unreachable(what: str, error: Exception) -> Unavailable:
    return Unavailable(f"cannot {what}: {error}", network_fix(str(error)))
