"""The installed vLLM: where its parts are, its backends, and a GPU for it to believe in."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from smokehouse.engines.vllm.runtime.fallback import fallback_backend
from smokehouse.portable.machine import has_nvcc
from smokehouse.portable.paths import module_name
from smokehouse.probes.installed import files_of, first_module, libraries_of, require
from smokehouse.probes.outcome import CannotTell, Mismatch, doing, per_target
from smokehouse.run.protocol import Known


@functools.cache
def layout() -> dict[str, Any]:
    """layout.toml, as the host sent it along. Each role has its names, the newest first."""
    return dict(json.loads(Path(__file__).with_name("layout.json").read_bytes()))


def not_found(what: str) -> CannotTell:
    return CannotTell(f"this vLLM's {what} is not where layout.toml says, so it was not probed.")


def sources_of(role: str, kind: str = "modules") -> dict[str, Path]:
    """The files of those modules with this role that the wheel has. Nothing is imported."""
    files = files_of("vllm").items()
    by_module = {module_name(file): path for file, path in files if file.endswith(".py")}
    return {name: by_module[name] for name in layout()[kind][role] if name in by_module}


def optional_module(role: str) -> ModuleType | None:
    return first_module(*layout()["modules"][role], package="vllm")


def module(role: str, kind: str = "modules") -> ModuleType:
    if not (found := first_module(*layout()[kind][role], package="vllm")):
        raise not_found(f"{role} module")
    return found


def libraries(role: str) -> dict[str, Path]:
    names = layout()["libraries"][role]
    return {file: path for file, path in libraries_of("vllm").items() if module_name(file) in names}


def imposed_backend(known: Known) -> str | None:
    """The one that the image's entrypoint would start the server with, in vLLM's spelling."""
    if named := os.environ.get(layout()["variables"]["backend"]):
        return named
    platform = next(iter(sources_of("cuda-platform").values()), None)
    return fallback_backend(known.fallback, known.capability, has_nvcc(), platform)


def spelling_of(backend: str) -> str:
    return str(layout()["spellings"][backend][0])


def our_name(spelling: str) -> str:
    """A backend that Smokehouse has no name for keeps vLLM's."""
    for name, spellings in layout()["spellings"].items():
        if spelling.upper() in spellings:
            return str(name)
    return spelling


def simulate(capability: int) -> None:
    """Make vLLM take its CUDA code paths with no GPU. A CPU target's capability is 0.

    Left alone it finds no platform, and skips the imports that would fail on the real one.
    """
    if not capability:
        return
    torch = require("torch")

    def device_capability(*_args: Any, **_kwargs: Any) -> tuple[int, int]:
        per_target()
        return divmod(capability, 10)

    torch.cuda.get_device_capability = device_capability
    torch.cuda.get_device_name = lambda *_args, **_kwargs: "Simulated GPU"
    platforms: Any = optional_module("platforms")
    if not hasattr(platforms, "resolve_current_platform_cls_qualname"):
        return  # Releases before 0.7 ask torch.
    if not (cuda_platform := next(iter(sources_of("cuda-platform")), None)):
        raise not_found("CUDA platform")
    doing("importing vLLM's CUDA platform")
    platforms.resolve_current_platform_cls_qualname = lambda: f"{cuda_platform}.NonNvmlCudaPlatform"
    platforms._current_platform = None
    try:
        _ = platforms.current_platform
    except Exception as error:
        raise Mismatch("vLLM's CUDA platform does not load.") from error
