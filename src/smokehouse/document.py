"""A YAML file as plain data in which every scalar is text, and every value knows its line.

YAML's own typing would make `python: 3.10` the number 3.1, and let a repeated key win silently.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from smokehouse.errors import BadInput

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 200_000  # with aliases expanded

_PASTING_SLIPS = {
    "\t": "indent with spaces; there is a tab here.",
    "\xa0": "retype the spaces here; one is a non-breaking space, as web pages have.",
    "```": "remove the Markdown fence around it.",
}
_NULLS = {"", "~", "null", "Null", "NULL"}


def fold_key(key: str) -> str:
    return key.lower().replace("_", "-")


@dataclass(frozen=True)
class Node:
    line: int
    value: "str | list[Node] | dict[str, Node] | None"
    weight: int = 1
    height: int = 0

    def plain(self) -> Any:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value

    def child(self, step: str | int) -> "Node | None":
        if isinstance(self.value, list) and isinstance(step, int):
            return self.value[step]
        if isinstance(self.value, dict) and isinstance(step, str):
            folded = (item for key, item in self.value.items() if fold_key(key) == fold_key(step))
            return self.value.get(step) or next(folded, None)
        return None

    def nearest(self, *steps: str | int) -> "Node":
        """The deepest node on a path, skipping the steps that the file does not have."""
        node = self
        for step in steps:
            node = node.child(step) or node
        return node


class _Reader:
    def __init__(self, path: Path | str, events: Iterator[Any]) -> None:
        self.path = path
        self.events = events
        self.anchors: dict[str, Node] = {}

    def refuse(self, line: int, message: str, fix: str) -> BadInput:
        return BadInput(message, fix, f"{self.path}:{line}")

    def node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refuse(line, f"*{event.anchor} names no anchor.", "define it above.")
            node = self.anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            node = Node(line, None if not event.style and event.value in _NULLS else event.value)
        elif depth < MAX_DEPTH:
            items = list(self.items(depth + 1))
            value = items if isinstance(event, yaml.SequenceStartEvent) else self.mapping(items)
            height = 1 + max((item.height for item in items), default=0)
            node = Node(line, value, 1 + sum(item.weight for item in items), height)
        else:
            node = Node(line, None, height=1)
        if depth + node.height > MAX_DEPTH:
            raise self.refuse(line, f"nested deeper than {MAX_DEPTH} levels.", "flatten it.")
        if node.weight > MAX_VALUES:
            raise self.refuse(line, f"more than {MAX_VALUES:,} values.", "split the file.")
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def items(self, depth: int) -> Iterator[Node]:
        for event in self.events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield self.node(event, depth)

    def mapping(self, items: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, item in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key.value, str):
                fix = "put it in quotes if it starts with a brace."
                raise self.refuse(key.line, "a key must be text.", fix)
            if key.value == "<<":
                for source in item.value if isinstance(item.value, list) else [item]:
                    if not isinstance(source.value, dict):
                        raise self.refuse(key.line, "<< merges mappings only.", "name a mapping.")
                    merged = source.value | merged
            elif key.value in own:
                message = f"`{key.value}` is repeated; it is also on line {own[key.value].line}."
                raise self.refuse(key.line, message, "keep one of the two.")
            else:
                own[key.value] = Node(key.line, item.value, item.weight, item.height)
        return merged | own


def read_document(path: Path) -> Node:
    with path.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadInput(f"the file is larger than {MAX_BYTES >> 20} MiB.", "split it.", path)
    return parse_document(data, path)


def parse_document(data: bytes, path: Path | str) -> Node:
    try:
        reader = _Reader(path, yaml.parse(data, yaml.SafeLoader))
        roots = [reader.node(e, 0) for e in reader.events if isinstance(e, yaml.NodeEvent)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        near = b"\n".join(data.splitlines()[max(0, line - 2) : line])
        causes = (fix for mark, fix in _PASTING_SLIPS.items() if mark.encode() in near)
        fix = next(causes, "close each bracket and quote, and quote text that has `: `.")
        raise BadInput(f"{error.problem}.", fix, f"{path}:{line}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise BadInput(f"{error.reason}.", "save the file as UTF-8.", f"{path}:{line}") from None
    roots = [root for root in roots if root.value is not None]
    if len(roots) > 1:
        raise reader.refuse(roots[1].line, "a second document starts here.", "remove the `---`.")
    if not roots:
        fix = "fill it in. For a matrix, see `smokehouse init`."
        raise BadInput("the file is empty.", fix, path)
    return roots[0]
