"""The newest vLLM whose image would audit clear for a fleet."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smokehouse.adhoc.check import PYTHONS, fitting_python, stack_for
from smokehouse.adhoc.lenient import Resolution, offers_for, resolve_leniently
from smokehouse.adhoc.request import Request
from smokehouse.audit.findings import Report, Verdict, verdict_after
from smokehouse.audit.package import Package
from smokehouse.engines.vllm.audit import judge_image, read_packages
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.hardware import cuda
from smokehouse.hardware.systems import glibc_of, numbers
from smokehouse.matrix.expand import DEFAULT_BASE
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources


@dataclass(frozen=True)
class Candidate:
    version: str
    verdict: Verdict
    reason: str = ""  # why it was passed over
    entry: dict[str, Any] | None = None
    report: Report | None = None


def candidates(request: Request, progress: Progress) -> Iterator[Candidate]:
    """Releases from the newest down, ending with the first that is clear."""
    if len({target.is_gpu for target in request.targets}) > 1:
        raise BadInput("a stack is for GPUs or for CPUs.", "ask for each kind by itself.")
    catalog = Catalog(stack_for(request, "vllm", PYTHONS[0]), read_sources(Path()))
    offers = [o for python in PYTHONS for o in offers_for(Pin("vllm"), python, catalog)]
    versions = {o.version for o in offers if not (o.yanked or o.version.is_prerelease)}
    if not versions:
        raise Unavailable("the index has no wheel of vLLM.", "check the index's address.")
    for version in map(str, sorted(versions, reverse=True)):
        pins = (Pin("vllm", f"=={version}"),)
        python = request.python or fitting_python(pins, catalog)
        base = DEFAULT_BASE.format(python=python)
        stack = stack_for(replace(request, pins=pins), f"vllm {version}", python, base)
        try:
            candidate = _try(version, request, stack, catalog, progress)
        except (Broken, Unavailable) as error:
            candidate = Candidate(version, verdict_after(error), error.message.partition("\n")[0])
        yield candidate
        if candidate.verdict == "clear":
            return


def none_is_clear(tried: list[Candidate]) -> SmokehouseError:
    if any(candidate.verdict == "unknown" for candidate in tried):
        return Unavailable("no release is known to be clear.", "mend what could not be read.")
    return Broken("no release is clear for this fleet.", "split the fleet, or upgrade its driver.")


def _try(
    version: str, request: Request, stack: Stack, catalog: Catalog, progress: Progress
) -> Candidate:
    resolution = resolve_leniently(
        list(stack.pins), [], glibc_of(stack.base), stack, catalog, force=False
    )
    # Most releases fall to the driver, and that needs no bytes.
    for wheel in resolution.wheels if request.driver and stack.is_gpu else ():
        if re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", wheel.name):
            major = numbers(wheel.version)[0]
            if cuda.is_older(request.driver or "", needed := cuda.driver_for_runtime(major)):
                return Candidate(version, "broken", f"Its CUDA {major} needs driver {needed}.")
    packages, unread = read_packages(resolution.wheels, catalog, progress)
    report = judge_image(stack, packages, unread, stack.targets)
    if report.verdict == "clear":
        return Candidate(version, "clear", "", _entry(stack, packages, resolution), report)
    worst = next(f for f in report.findings if f.prevents_clear)
    return Candidate(version, report.verdict, f"On {', '.join(worst.targets)}: {worst.message}")


def _entry(stack: Stack, packages: dict[str, Package], resolution: Resolution) -> dict[str, Any]:
    vllm, torch = packages["vllm"], packages.get("torch")
    built_for = torch.stamp("cuda") if torch else None
    required = {declared.name for package in packages.values() for declared in package.requires}
    settings = {
        "python": stack.python,
        "cuda": built_for,
        "vllm": vllm.version,
        "torch": torch.version if torch else None,
        "as-of": str(resolution.as_of or "none"),
        "targets": list(map(str, stack.targets)),
        "driver": next(iter(stack.drivers.values()), None),
        "backends": {name: list(map(str, targets)) for name, targets in stack.promises.items()},
        "omit": {name: "it has no wheel" for name in resolution.omitted if name in required},
    }
    device = f"cu{built_for.replace('.', '')}" if built_for else "cpu"
    name = f"vllm{vllm.version.partition('+')[0]}-{device}"
    return {name: {key: value for key, value in settings.items() if value}}
