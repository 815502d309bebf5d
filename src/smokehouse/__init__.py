"""Locked, reproducible vLLM images, proved per architecture. The interface is the command."""

from importlib.metadata import version

__version__ = version("smokehouse")
__all__ = ["__version__"]
