"""An image's name, as Docker reads it."""

import re
from dataclasses import dataclass

_REFERENCE = re.compile(
    r"(?:(?P<host>(?:localhost|[\w-]+(?:\.[\w-]+)+)(?::\d+)?|[\w-]+:\d+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?"
    r"(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    host: str | None
    repository: str
    tag: str | None
    digest: str | None

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.host, self.repository)))

    @property
    def version(self) -> str:
        """What a registry is asked for."""
        return self.digest or self.tag or "latest"


def parse_reference(text: str) -> Reference:
    if not (found := _REFERENCE.fullmatch(text)):
        raise ValueError(f"`{text}` is not an image's name, such as name:tag or name@sha256:…")
    return Reference(**found.groupdict())


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]
