"""The baked modules, offered to FlashInfer as its package of prebuilt ones would offer them."""

import os
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

__version__ = version("flashinfer-python")
# As in FlashInfer's own cache: <version>/<architecture>/cached_ops/<module>/<module>.so
_ROOT = Path(os.environ["SMOKEHOUSE_BAKED_FOLDER"], "flashinfer", __version__)
_FOLDERS = sorted(_ROOT.glob("*/cached_ops"))


def get_jit_cache_dir() -> str:
    """Earlier releases ask this."""
    return str(_FOLDERS[0] if _FOLDERS else _ROOT)


def get_jit_cache_providers() -> list[SimpleNamespace]:
    return [
        SimpleNamespace(
            provider_id=f"baked-{folder.parent.name}",
            distribution="smokehouse-baked",
            version=__version__,
            jit_cache_dir=folder,
            cuda_architectures=[f"sm{folder.parent.name}"],
            modules=[module.name for module in folder.iterdir()],
        )
        for folder in _FOLDERS
    ]
