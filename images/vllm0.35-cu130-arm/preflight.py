"""Compare the machine with what the image was built for. A refusal names what would work."""

from __future__ import annotations

import math
import mmap
import os
import re
import struct
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from machine import Driver, Gpu, cpu_target

_FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_PTX = 1


def option(arguments: list[str], *names: str) -> str | None:
    """The last value of one of vLLM's options, which take dashes and underscores alike."""
    value = None
    for argument, following in zip(arguments, [*arguments[1:], ""]):
        name, equals, inline = argument.partition("=")
        if name.replace("_", "-") in names:
            value = inline if equals else following
    return value


def refusal(
    image: dict[str, Any], driver: Driver, arguments: list[str], backend: str | None, has_nvcc: bool
) -> str | None:
    device = (option(arguments, "--device") or "").lower()
    forced = image["backends"].get((backend or "").upper())
    if not image["cuda"]:
        return _on_cpu(image, device, backend if forced else None)
    if device == "cpu":
        return (
            "`--device cpu` was given, and this is a CUDA build of vLLM, which has no CPU kernels. "
            f"Leave the option out and run on {_listed(image)}, or use the image of a CPU stack."
        )
    if not driver.gpus:
        oldest = (
            f" with driver {image['cuda']['driver']} or later" if image["cuda"]["major"] else ""
        )
        return (
            f"This image needs a GPU, and {driver.trouble}. Start it with `docker run --gpus all`, "
            f"or a limit for nvidia.com/gpu, on {_listed(image)}{oldest}. Without a GPU, use the "
            "image of a CPU stack."
        )
    if driver.cuda < image["cuda"]["major"] * 1000:
        compat = f"{image['why_no_compat']}. " if image.get("why_no_compat") else ""
        offer = "" if image.get("compat") else " On a data-centre card, try `compat: true`."
        return (
            f"The NVIDIA driver runs CUDA up to {driver.cuda_name}, and this image is built for "
            f"CUDA {image['cuda']['major']}. {compat}Install driver {image['cuda']['driver']} or "
            f"later on the host, or use the image of a stack for CUDA {driver.cuda // 1000}.{offer}"
        )
    for gpu in driver.gpus[: _cards_wanted(arguments)]:
        if found := (
            _unlisted(image, gpu, driver.gpus)
            or (forced and _unfit(image, gpu, str(backend), has_nvcc))
            or _ptx_too_new(image, gpu, driver, backend)
        ):
            return str(found)
    return None


def _listed(image: dict[str, Any]) -> str:
    names = [f"{name} ({card})" if card else name for name, card in image["targets"].items()]
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _on_cpu(image: dict[str, Any], device: str, backend: str | None) -> str | None:
    if backend or device == "cuda":
        what = f"The backend {backend}" if backend else "`--device cuda`"
        return (
            f"{what} needs a GPU, and this is a CPU build of vLLM. Leave it out, or use the image "
            "of a CUDA stack."
        )
    has = cpu_target()
    if has == "cpu-avx512" or has in image["targets"]:
        return None
    needed = "AVX2" if "cpu-avx2" in image["targets"] else "AVX-512"
    other = ", or use the image of a stack that lists cpu-avx2" if has else ""
    return (
        f"This CPU lacks {needed}, so vLLM would die of an illegal instruction. Run the image on "
        f"{_listed(image)}{other}. In a virtual machine, pass the host's CPU model through."
    )


def _cards_wanted(arguments: list[str]) -> int:
    """vLLM takes the first visible cards, so one that it will not use stops nothing."""
    kinds = (("tensor", "-tp"), ("pipeline", "-pp"), ("data", "-dp"))
    sizes = (option(arguments, f"--{kind}-parallel-size", short) for kind, short in kinds)
    return max(
        1, math.prod(int(size) for size in sizes if size and re.fullmatch("[0-9]{1,4}", size))
    )


def _unlisted(image: dict[str, Any], gpu: Gpu, gpus: list[Gpu]) -> str | None:
    if f"sm{gpu.capability}" in image["targets"]:
        return None
    cause = f"GPU {gpu.number} is a {gpu}, and this image is built for {_listed(image)}."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    fitting = [
        visible[each.number] if len(visible) >= len(gpus) and visible[0] else str(each.number)
        for each in gpus
        if f"sm{each.capability}" in image["targets"]
    ]
    if fitting:
        return f"{cause} Set CUDA_VISIBLE_DEVICES={','.join(fitting)} to use the cards that fit."
    return f"{cause} Use one of those, or the image of a stack that lists sm{gpu.capability}."


def _unfit(image: dict[str, Any], gpu: Gpu, backend: str, has_nvcc: bool) -> str | None:
    def obstacle(facts: dict[str, Any]) -> str | None:
        if gpu.capability < facts["from"]:
            return f"needs sm{facts['from']} or later, and GPU {gpu.number} is a {gpu}"
        if facts.get("lacks") and not (facts["lacks"] == "nvcc" and has_nvcc):
            return f"needs {facts['lacks']}, which this image lacks"
        return None

    if not (cause := obstacle(image["backends"][backend.upper()])):
        return None
    fit = [n for n, facts in image["backends"].items() if "_V1" not in n and not obstacle(facts)]
    others = f", or name {' or '.join(fit)}" if fit else ""
    return f"The backend {backend} was asked for, but it {cause}. Leave the choice to vLLM{others}."


def _ptx_too_new(
    image: dict[str, Any], gpu: Gpu, driver: Driver, backend: str | None
) -> str | None:
    """On the newest cards FlashAttention 2 is PTX, which only its own toolkit's driver compiles."""
    rule = image["cuda"]["ptx"]
    if (
        gpu.capability not in rule["capabilities"]
        or "FLASH_ATTN" not in (backend or "FLASH_ATTN").upper()
    ):
        return None
    codes = list(_first_kernels(Path(sysconfig.get_path("platlib"), rule["library"])))
    if any(kind != _PTX and built // 10 == gpu.capability // 10 for kind, built, _ in codes):
        return None
    isa = min((version for kind, _, version in codes if kind == _PTX), default=0)
    cuda, needed = rule["drivers"].get(str(isa), (0, ""))
    if driver.cuda >= cuda:
        return None
    return (
        f"On a {gpu} FlashAttention must be compiled by the driver, and this one, for CUDA "
        f"{driver.cuda_name}, is too old for that. Install driver {needed} or later on the host, "
        "or set VLLM_ATTENTION_BACKEND=TRITON_ATTN."
    )


def _first_kernels(library: Path) -> Iterator[tuple[int, int, int]]:
    """The kind, architecture and version of each build of the library's first CUDA source file."""
    if not library.is_file() or not library.stat().st_size:
        return
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (start := data.find(_FATBIN)) < 0:
            return
        at = start + 16
        end = min(at + struct.unpack_from("<Q", data, start + 8)[0], len(data))
        while at + 32 <= end:
            kind, header, payload, minor, major, built = struct.unpack_from("<H2xIQ8xHHI", data, at)
            yield kind, built, 10 * major + minor
            at += max(header + payload, 32)
