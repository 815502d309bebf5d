"""Makes this process ready to import a Transformers that can judge a model, or says why not."""

from __future__ import annotations

import importlib
import importlib.metadata
import re
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from smokehouse.probes.outcome import CannotTell, doing


def _release(version: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(version or ""))[:3]]


def prepare(config: dict[str, Any], wheels: Path) -> None:
    """An older one than saved the configuration may drop a setting, just as the stack's does."""
    doing("importing Transformers")
    folder = tempfile.mkdtemp()
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    sys.path.insert(0, folder)
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        raise CannotTell("the stack has no Transformers to judge them.") from None
    if _release(version) < _release(saved := config.get("transformers_version")):
        raise CannotTell(f"Transformers {saved} saved the model, and only {version} was to be had.")
    # With a card in sight, it would take the same compiled kernels as the server.
    importlib.import_module("torch").cuda.is_available = lambda: False
