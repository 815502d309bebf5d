"""vLLM's attention backends, and which of them runs unasked.

This is the one statement of that choice. The audit calls `expected_backend`. The entrypoint and
the probes are handed `fallback_rule` as JSON, and both apply it with runtime/fallback.py.
"""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from smokehouse.engines.vllm.layout import LAYOUT
from smokehouse.hardware.cuda import NVCC, toolkit_knows
from smokehouse.hardware.targets import Target
from smokehouse.stored import Frozen

BACKEND_VARIABLE: str = LAYOUT["variables"]["backend"]
FALLBACK = "triton"  # It needs no nvcc, and runs wherever FlashInfer does.
PREBUILT_FLASHINFER = "flashinfer-jit-cache"
_FLASHINFER_DEFAULT_FROM = 100  # in releases whose backend names no lowest capability
_OFF = ("0", "off", "false", "no")


class Backend(Frozen):
    name: str
    spellings: tuple[str, ...]
    lowest_capability: int = Field(alias="from")
    packages: tuple[str, ...]
    may_be_default_on: tuple[int, ...] = Field((), alias="may-be-default")
    never_default: tuple[str, ...] = Field((), alias="never-default")
    imports: str | None = None

    def runs_on(self, target: Target) -> bool:
        if self.name == "cpu":
            return not target.is_gpu
        return target.capability >= self.lowest_capability


BACKENDS = {name: Backend(name=name, **row) for name, row in LAYOUT["backend"].items()}


def _fold(spelling: str) -> str:
    return re.sub(r"[\s_-]", "", spelling.lower())


def find_backend(spelling: str) -> Backend | None:
    """The backend by our name for it or by vLLM's."""
    for backend in BACKENDS.values():
        if _fold(spelling) in map(_fold, (backend.name, *backend.spellings)):
            return backend
    return None


def fallback_rule(
    packages: Container[str],
    toolkit: str | None,
    targets: Sequence[Target],
    promises: Mapping[str, Sequence[Target]],
) -> dict[str, Any] | None:
    """Where FlashInfer has no compiler, the entrypoint steers vLLM away from it.

    With a toolkit it still does where that cannot compile, or where Triton alone is promised.
    """
    can_compile = NVCC in packages or PREBUILT_FLASHINFER in packages
    if can_compile or "flashinfer-python" not in packages:
        return None
    capabilities = BACKENDS["flashinfer"].may_be_default_on
    rule = {"backend": BACKENDS[FALLBACK].spellings[0], "capabilities": capabilities}
    if not toolkit:
        return rule
    on_triton = set(promises.get(FALLBACK, ())) - set(promises.get("flashinfer", ()))
    steered = [
        target.capability
        for target in targets
        if target.capability in capabilities
        if target in on_triton or not toolkit_knows(toolkit, target.capability)
    ]
    return rule | {"capabilities": steered, "despite_nvcc": True} if steered else None


@dataclass(frozen=True)
class Offered:
    """What one vLLM wheel, among the packages beside it, has to choose from."""

    modules: Mapping[str, Sequence[str]]  # each backend's, in the wheel
    packages: Container[str]
    bundles_flash_attention: bool
    flashinfer_from: int | None  # the lowest capability on which it lets FlashInfer run
    knows_fallback: bool  # whether its CUDA platform names the backend that the entrypoint would
    fallback: Mapping[str, Any] | None  # the entrypoint's rule

    def has_default_module(self, backend: str) -> bool:
        return bool(set(self.modules[backend]) - set(BACKENDS[backend].never_default))

    def has_package(self, backend: str) -> bool:
        return any(name in self.packages for name in BACKENDS[backend].packages)


def expected_backend(
    offered: Offered,
    target: Target,
    env: Mapping[str, str],
    in_our_image: bool,
    dtype: str | None = None,
) -> str | None:
    """What a server with no arguments runs. None if the wheel has no backend that we know."""
    if not target.is_gpu:
        return "cpu"
    if forced := find_backend(env.get(BACKEND_VARIABLE, "")):
        return forced.name
    if in_our_image and _entrypoint_steps_in(offered, target, env):
        return FALLBACK
    if dtype == "float32":  # FlashInfer and FlashAttention have no kernels for it.
        return _for_any_dtype(offered)
    return _own_choice(offered, target)


def _entrypoint_steps_in(offered: Offered, target: Target, env: Mapping[str, str]) -> bool:
    rule = offered.fallback
    if not rule or env.get("SMOKEHOUSE_FALLBACK", "").strip().lower() in _OFF:
        return False
    has_fallback = offered.knows_fallback and bool(offered.modules[FALLBACK])
    return has_fallback and target.capability in rule["capabilities"]


def _own_choice(offered: Offered, target: Target) -> str | None:
    """vLLM's order of preference. The compile rung asks its selector, and outranks this."""
    if (
        offered.has_default_module("flashinfer")
        and offered.has_package("flashinfer")
        and target.capability in BACKENDS["flashinfer"].may_be_default_on
        and target.capability >= (offered.flashinfer_from or _FLASHINFER_DEFAULT_FROM)
    ):
        return "flashinfer"
    if (
        offered.has_default_module("flash-attn")
        and (offered.bundles_flash_attention or offered.has_package("flash-attn"))
        and BACKENDS["flash-attn"].runs_on(target)
    ):
        return "flash-attn"
    return _for_any_dtype(offered)


def _for_any_dtype(offered: Offered) -> str | None:
    for backend in ("xformers", "triton"):
        if offered.has_default_module(backend):
            return backend
    return None
