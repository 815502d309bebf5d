"""What the run-time compilers made on the launch rung, kept for the next run of the same cell."""

import os
from pathlib import Path
from typing import Any

from smokehouse.files import cache_folder, checksum_of, code_version

_CARD_CODE = ("virtual_gpu/*.py", "virtual_gpu/api/*", "virtual_gpu/c/**/*.[ch]")


def compiled_entry(stack_key: str, card: dict[str, Any] | None) -> Path:
    """The stack fixes the compilers and their input. The card's answers steer their choices."""
    key = checksum_of(stack_key, card, card and code_version(*_CARD_CODE))
    return cache_folder() / "compiled" / f"{key[:32]}.tar"


def compiled_folder(stack_key: str, card: dict[str, Any] | None) -> Path:
    """The same, for an environment on this machine."""
    folder = compiled_entry(stack_key, card).with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)  # `cache prune` goes by the last use
    return folder
