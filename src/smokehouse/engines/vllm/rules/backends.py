"""`device`, `backend` and `isa`: whether the path that vLLM takes can work on the target."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.package import POLICY, Package
from smokehouse.engines.vllm.backends import BACKEND_VARIABLE, BACKENDS
from smokehouse.engines.vllm.layout import LAYOUT, LIBRARIES
from smokehouse.engines.vllm.rules.deployment import VllmDeployment
from smokehouse.hardware import cuda
from smokehouse.hardware.systems import numbers

_HALF_ONLY = ("flash-attn", "flashinfer")
_TURING = 75
_XFORMERS_PAGED_FROM = 80  # Its operators triton_splitK, fa2F and fa3F all ask for that.
_ANOTHER = "choose another backend for this target."
_ALL_THREE = "try a build with all three CPU libraries, or a plain version to build one."


def _is_cuda_build(package: Package) -> bool | None:
    """None where neither the bytes nor the version can tell."""
    if not package.facts:
        kind = re.search(r"\+(cu\d|cpu|rocm|xpu)", package.version)
        return kind[1].startswith("cu") if kind else None
    if not package.is_cuda_build and any(library.defect for library in package.libraries):
        return None
    return package.is_cuda_build


def device(deployment: VllmDeployment) -> Iterator[Finding]:
    for name in ("vllm", "torch"):
        package = deployment.packages.get(name)
        if not package or _is_cuda_build(package) in (None, deployment.target.is_gpu):
            continue
        basis = "" if package.facts else " That goes by its version number, since it was not read."
        if deployment.target.is_gpu:
            message = f"{package} links no CUDA library, and the target is a GPU.{basis}"
            yield Finding("device", "error", name, message, f"try a CUDA build of {name}.")
        else:
            yield Finding(
                "device",
                error_if(name == "vllm"),  # A CUDA torch does compute on a CPU.
                name,
                f"{package} is a CUDA build, and the target is a CPU.{basis}",
                f"try a CPU build of {name}, whose version ends in +cpu.",
            )


class _Obstacle(NamedTuple):
    package: str
    cause: str  # what follows "The backend X"
    fix: str = _ANOTHER


def backend(deployment: VllmDeployment) -> Iterator[Finding]:
    installation, target = deployment.installation, deployment.target
    for name in deployment.backends:
        if obstacle := next(_obstacles(deployment, name), None):
            role = "promised" if name in deployment.promised else "default"
            subject, fix = f"The {role} backend {name}", obstacle.fix
            if deployment.forced and deployment.forced.name == name:
                subject = f"The backend {name}, which {BACKEND_VARIABLE} forces,"
                fix = fix.replace(_ANOTHER, f"remove {BACKEND_VARIABLE}, so that vLLM chooses.")
            yield Finding("backend", "error", obstacle.package, f"{subject} {obstacle.cause}", fix)
    if installation.dtype == "bfloat16" and 0 < target.capability < cuda.LOWEST_WITH_BFLOAT16:
        message = f"{target} has no bfloat16, which needs sm80 or later."
        yield Finding("backend", "error", "vllm", message, "serve with `--dtype float16`.")


def _obstacles(deployment: VllmDeployment, name: str) -> Iterator[_Obstacle]:
    """Why a backend cannot work here, the most basic reason first."""
    wheel, target, package = deployment.wheel, deployment.target, deployment.package_for(name)
    if not BACKENDS[name].runs_on(target):
        needed = "a CPU" if name == "cpu" else f"sm{BACKENDS[name].lowest_capability} or later"
        yield _Obstacle(name, f"cannot run on {target}: it needs {needed}.")
    if _is_not_in_the_wheel(deployment, name):
        cause = f"is not among the backends of {wheel}."
        yield _Obstacle("vllm", cause, f"try another vLLM, or {_ANOTHER}")
    if not package and _needs_a_package(deployment, name):
        wanted = BACKENDS[name].packages[0]
        cause = f"needs {wanted}, which is not in the stack."
        yield _Obstacle(wanted, cause, f"add {wanted}, or {_ANOTHER}")
    is_read = package and package.facts
    if name == "xformers" and is_read and not deployment.known_main_binaries(name):
        cause = f"needs xformers/_C.so, which {package} lacks."
        yield _Obstacle(name, cause, "try a compiled xformers wheel.")
    if name == "xformers" and target.capability < _XFORMERS_PAGED_FROM and _is_paged(deployment):
        cause = (
            f"cannot decode on {target}: {wheel} gives it a paged mask, which only its operators "
            f"for sm{_XFORMERS_PAGED_FROM} or later take."
        )
        yield _Obstacle(name, cause)
    if name == "flashinfer":
        yield from _flashinfer_obstacles(deployment, package)
    # Left to itself, vLLM takes another backend for float32.
    is_promised_half = name in _HALF_ONLY and name in deployment.promised
    if is_promised_half and deployment.installation.dtype == "float32":
        fix = "use float16 or bfloat16, or xformers or Triton."
        yield _Obstacle(name, "has no float32 kernels.", fix)


def _is_not_in_the_wheel(deployment: VllmDeployment, name: str) -> bool:
    """A backend that may only have moved is the `layout` rule's to report."""
    wheel = deployment.wheel
    if not wheel or wheel.backend_modules[name] or name in wheel.moved_backends:
        return False
    return any(wheel.backend_modules.values())


def _is_paged(deployment: VllmDeployment) -> bool:
    """vLLM 0.11's xformers backend is. The older one decodes with a kernel of vLLM's own."""
    wheel = deployment.wheel
    if not wheel or not wheel.backend_modules["xformers"]:
        return False
    for module in wheel.backend_modules["xformers"]:
        names = (name for each in wheel.imports_of(module) for name in each.names)
        if not any(name.startswith("PagedBlockDiagonal") for name in names):
            return False
    return True


def _needs_a_package(deployment: VllmDeployment, name: str) -> bool:
    if deployment.server and not deployment.wheel:
        return False  # An unread vLLM may bundle it, or depend on it.
    if name == "flash-attn" and deployment.wheel:
        return not deployment.wheel.offered.bundles_flash_attention
    return bool(BACKENDS[name].packages)


def _flashinfer_obstacles(
    deployment: VllmDeployment, package: Package | None
) -> Iterator[_Obstacle]:
    wheel, target = deployment.wheel, deployment.target
    if wheel and target.capability < (floor := wheel.offered.flashinfer_from or 0):
        yield _Obstacle("vllm", f"is refused on {target} by {wheel}, which needs sm{floor}.")
    if package and package.version and not package.facts and target.capability == _TURING:
        first = LAYOUT["packages"]["first-flashinfer-with-sm75"]
        if numbers(package.version.partition("+")[0]) < numbers(first):
            cause = (
                f"hangs on {target}: releases before {first} have no code for it. That goes by "
                f"the version number of {package}, since its wheel was not read."
            )
            yield _Obstacle(package.name, cause, f"try FlashInfer {first} or later, or {_ANOTHER}")


def _hosts_that_load(module: str, is_the_only_one: bool) -> str:
    if module in LIBRARIES["cpu-avx2"]:
        return "with AVX2"
    if module in LIBRARIES["cpu-avx512"]:
        return "with AVX-512"
    return "of any kind" if is_the_only_one else "with AVX-512 and bfloat16"


def isa(deployment: VllmDeployment) -> Iterator[Finding]:
    picked, target = deployment.cpu_libraries, deployment.target.name
    for module, binary in picked.items():
        if not binary:
            hosts = _hosts_that_load(module, len(picked) == 1)
            message = (
                f"On a CPU {hosts}, vLLM loads {module} and no other. {deployment.wheel} lacks it."
            )
            yield Finding("isa", "error", "vllm", message, _ALL_THREE)
            continue
        has_avx512 = binary.library.avx512_moves >= POLICY["avx512-moves"]
        if has_avx512 and target == "cpu-avx2":
            message = f"{binary} is compiled for AVX-512, and dies of SIGILL on a CPU with AVX2."
            fix = "try a build that has an AVX2 library, or take cpu-avx2 out of `targets`."
            yield Finding("isa", "error", "vllm", message, fix)
        elif not has_avx512 and target == "cpu-avx512" and not binary.library.defect:
            message = f"{binary} has no AVX-512 code, so it runs at the speed of AVX2."
            yield Finding("isa", "warning", "vllm", message, _ALL_THREE)
