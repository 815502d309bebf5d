"""Which certificate authorities a registry is checked against: those that Docker would take."""

import os
import ssl
from pathlib import Path
from typing import Any

import certifi
from requests.adapters import HTTPAdapter

from smokehouse.errors import BadInput


def authority_folders(host: str) -> list[Path]:
    own = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    folders = (top / "certs.d" / host for top in (Path("/etc/docker"), own))
    return [folder for folder in folders if host and os.access(folder, os.R_OK)]


class RegistryTrust(HTTPAdapter):
    """The system's, the usual public ones, and the *.crt files of Docker's folder for the host."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._context: ssl.SSLContext | None = None
        super().__init__()

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.load_verify_locations(certifi.where())
        for folder in authority_folders(self._host):
            try:
                for authority in folder.glob("*.crt"):
                    context.load_verify_locations(authority)
                for client in folder.glob("*.cert"):
                    context.load_cert_chain(client, client.with_suffix(".key"))
            except ssl.SSLError:
                raise BadInput("a certificate cannot be read.", "save it as PEM.", folder) from None
        return context

    def build_connection_pool_key_attributes(self, *args: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **options)
        self._context = pool["ssl_context"] = self._context or self._load()
        return host, pool
