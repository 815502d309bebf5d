"""The files that a container of an image would see, read from its layers. Nothing is run."""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_MOST_LINKS = 40  # as in Linux
_NOWHERE = "/\0"  # No file has this name.
_LARGEST_KEPT = 2**26
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


@dataclass
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    link: str | None = None
    content: bytes = b""


class FileTree:
    def __init__(self, kept: re.Pattern[str]) -> None:
        """It holds the content of the files whose names match `kept`."""
        self._root, self._kept = _Node(), kept

    def add_layer(self, archive: Path) -> None:
        """Raises tarfile.TarError."""
        added = []
        with tarfile.open(archive, "r:*") as layer:
            for member in layer:
                folder, name = posixpath.split(posixpath.normpath(f"/{member.name}"))
                if name == _OPAQUE:
                    self._folder(folder).children.clear()
                elif name.startswith(_WHITEOUT):
                    self._folder(folder).children.pop(name.removeprefix(_WHITEOUT), None)
                elif name:
                    added.append((folder, name, self._node_of(layer, member, name)))
        for folder, name, node in added:  # only now, since whiteouts hide lower layers alone
            siblings = self._folder(folder).children
            if node or name not in siblings or siblings[name].link:
                siblings[name] = node or _Node()

    def _node_of(self, layer: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> _Node | None:
        """None for a folder, which keeps what lower layers have in it."""
        if member.isdir():
            return None
        if member.issym():
            return _Node(link=member.linkname)
        is_kept = self._kept.fullmatch(name) and member.size <= _LARGEST_KEPT
        stream = layer.extractfile(member) if is_kept else None
        return _Node(content=stream.read() if stream else b"")

    def _folder(self, path: str) -> _Node:
        node = self._root
        for name in filter(None, self.real_path(path).split("/")):
            node = node.children.setdefault(name, _Node())
        return node

    def _node_at(self, real_path: str) -> _Node | None:
        node: _Node | None = self._root
        for name in filter(None, real_path.split("/")):
            node = node and node.children.get(name)
        return node

    def real_path(self, path: str) -> str:
        done, waiting, links = "/", path.split("/"), 0
        while waiting:
            step = posixpath.normpath(posixpath.join(done, waiting.pop(0)))
            node = self._node_at(step)
            if node and node.link:
                if (links := links + 1) > _MOST_LINKS:
                    return _NOWHERE
                waiting = node.link.split("/") + waiting
                done = "/" if node.link.startswith("/") else done
            else:
                done = step
        return done

    def has(self, path: str) -> bool:
        return self._node_at(self.real_path(path)) is not None

    def read(self, path: str) -> bytes:
        node = self._node_at(self.real_path(path))
        return node.content if node else b""

    def paths_in(self, folder: str) -> Iterator[str]:
        """Links that lead nowhere are left out."""
        node = self._node_at(self.real_path(folder))
        paths = (posixpath.join(folder, name) for name in (node.children if node else ()))
        return filter(self.has, paths)
