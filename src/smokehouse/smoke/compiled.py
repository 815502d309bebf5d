"""What the run-time compilers made on the launch rung, kept for the next run of the same cell."""

from pathlib import Path
from typing import Any

from smokehouse.files import cache_folder, checksum_of, code_version

_CARD_CODE = ("virtual_gpu/*.py", "virtual_gpu/api/*", "virtual_gpu/c/**/*.[ch]")


def compiled_entry(image_id: str, card: dict[str, Any] | None) -> Path:
    """The image fixes the compilers and their input. The card's answers steer their choices."""
    key = checksum_of(image_id, card, code_version(*_CARD_CODE))
    return cache_folder() / "compiled" / f"{key[:32]}.tar"
