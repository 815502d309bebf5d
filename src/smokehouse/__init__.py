"""Locked, reproducible vLLM images, proved per architecture."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from smokehouse.errors import SmokehouseError

if TYPE_CHECKING:
    from smokehouse.api import check

__version__ = version("smokehouse")
__all__ = ["SmokehouseError", "__version__", "check"]


def __getattr__(name: str) -> Any:
    """`check` is imported on first use, so that the command does not pay for it at every start."""
    if name != "check":
        raise AttributeError(f"module 'smokehouse' has no attribute {name!r}")
    from smokehouse.api import check

    return check
