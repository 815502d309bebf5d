"""Which code runs on which GPU, and under which driver."""

import re
from collections.abc import Mapping
from functools import cache

from smokehouse.files import own_table
from smokehouse.hardware.systems import numbers
from smokehouse.virtual_gpu.description import driver_functions

_CUDA = own_table("hardware/cuda.toml")
NVCC = "nvidia-cuda-nvcc"  # The wheel of that name with -cu12 is no compiler: it has ptxas alone.
PARTS_OF_NVCC = {
    "nvidia-cuda-runtime": "headers",
    "nvidia-cuda-crt": "headers",
    "nvidia-nvvm": "compiler",
}
LOWEST_WITH_BFLOAT16 = 80
PTX_TOOLKITS: dict[str, list[str]] = _CUDA["ptx"]


def code_runs_on(capability: int, architecture: int, suffix: str, is_ptx: bool) -> bool:
    if suffix == "a":
        return architecture == capability
    same_major = architecture // 10 == capability // 10
    return architecture <= capability and (same_major or (is_ptx and not suffix))


def is_older(driver: str, needed: str) -> bool:
    """`550` stands for the whole branch, so it is not older than 550.54.14."""
    have = numbers(driver)
    return have < numbers(needed)[: len(have)]


def _at_least(rows: dict[str, str], key: int) -> str:
    """The first row at or after `key`. Past the table, the next driver branch is a lower bound."""
    for row, driver in rows.items():
        if int(row) >= key:
            return driver
    newest_branch = max(numbers(driver)[0] for driver in rows.values())
    return str(newest_branch + 1)


def driver_for_runtime(major: int) -> str:
    return _at_least(_CUDA["runtime"], major)


def driver_for_ptx(isa: int) -> str:
    return _at_least({row: driver for row, (_, driver) in _CUDA["ptx"].items()}, isa)


def driver_for_capability(capability: int) -> str | None:
    toolkit = _CUDA["first-toolkit"].get(str(capability))
    return next((driver for cuda, driver in _CUDA["ptx"].values() if cuda == toolkit), None)


@cache
def _drivers_by_cuda() -> dict[str, str]:
    """The oldest first."""
    rows = (*PTX_TOOLKITS.values(), *_CUDA["other-toolkits"].items())
    drivers = {as_number(toolkit): driver for toolkit, driver in rows}
    return {str(number): drivers[number] for number in sorted(drivers)}


def driver_for_function(symbol: str) -> str | None:
    """The first that exports it. None for one that is not the driver's, or is in every driver."""
    since = driver_functions(2**31).get(re.sub(r"_pt(ds|sz)$", "", symbol), 0)
    drivers = _drivers_by_cuda()
    return None if since <= int(next(iter(drivers))) else _at_least(drivers, since)


def as_number(toolkit: str) -> int:
    """13.0 as the driver reports it: 13000."""
    major, minor = numbers(toolkit)[:2]
    return 1000 * major + 10 * minor


def toolkit_of_driver(driver: str) -> str | None:
    """The newest CUDA in the table that a driver runs."""
    rows = (*PTX_TOOLKITS.values(), *_CUDA["other-toolkits"].items())
    known = [toolkit for toolkit, first in rows if not is_older(driver, first)]
    return max(known, key=numbers, default=None)


def number_of_driver(driver: str) -> int:
    """That CUDA, as the driver reports it."""
    return as_number(toolkit_of_driver(driver) or "0.0")


def toolkit_knows(version: str, capability: int) -> bool:
    first = _CUDA["first-toolkit"].get(str(capability), "0")
    is_new_enough = numbers(version) >= numbers(first)
    return is_new_enough and capability >= lowest_capability(numbers(version)[0])


def lowest_capability(major: int) -> int:
    return int(_CUDA["lowest-capability"].get(str(min(major, 13)), 0))


def shared_memory(capability: int) -> int:
    """The most bytes that one block of a kernel may take."""
    return 1024 * int(_CUDA["shared-memory"][str(capability)])


def runtime_release(versions: Mapping[str, str]) -> str | None:
    """Of the newest runtime among these packages, such as 12.8."""
    runtimes = (v for name, v in versions.items() if name.startswith("nvidia-cuda-runtime") and v)
    newest = max(runtimes, key=numbers, default=None)
    return newest and "{}.{}".format(*numbers(newest), 0)


def runtime_major(versions: Mapping[str, str]) -> int:
    """It is 0 with no runtime."""
    return numbers(runtime_release(versions) or "0")[0]
