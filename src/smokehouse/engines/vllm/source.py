"""How vLLM is built for CPUs from its sdist. The scripts of the build are in cpu_build/."""

import re
from collections.abc import Mapping
from pathlib import Path

from smokehouse.engines.vllm.layout import LAYOUT, LIBRARIES

_RECIPE = LAYOUT["cpu-build"]
REQUIREMENTS: list[str] = _RECIPE["requirements"]
BUILD_REQUIREMENTS: list[str] = _RECIPE["build-requirements"]
BUILD_APT = tuple(_RECIPE["apt"])
RUN_TIME_APT = tuple(_RECIPE["run-time-apt"])
SCRIPTS = tuple(
    Path(__file__).with_name("cpu_build") / name
    for name in ("build-cpu-wheel.sh", "onednn.cmake", "vllm.cmake")
)


def is_needed_for_locking(file: str) -> bool:
    return bool(re.fullmatch(r"requirements/.*\.txt", file)) or file == _RECIPE["cmake"]


def builds_for_any_cpu(texts: Mapping[str, str]) -> bool:
    """Earlier releases build one library, for the CPU that compiles it."""
    cmake = texts.get(_RECIPE["cmake"], "")
    return any(module.rpartition(".")[2] in cmake for module in LIBRARIES["cpu-avx2"])


def build_variables(version: str) -> dict[str, str]:
    return {"VLLM_TARGET_DEVICE": "cpu", "VLLM_VERSION_OVERRIDE": version}
