"""Paths within wheels, and where they are installed."""

from __future__ import annotations

import re


def module_name(file: str) -> str:
    """From a path in a wheel, of a source file or of an extension."""
    folder, _, leaf = file.rpartition("/")
    dotted = f"{folder}/{leaf.partition('.')[0]}".strip("/").replace("/", ".")
    return dotted.removesuffix(".__init__")


def in_wheel(text: str) -> str:
    """Each path into site-packages becomes the path that the file has in its wheel."""
    return re.sub(r"/\S*/(site|dist)-packages/", "", text)
