"""`toolchain`: whether what vLLM compiles at run time can be compiled for the target."""

from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.package import Package
from smokehouse.engines.vllm.backends import PREBUILT_FLASHINFER
from smokehouse.engines.vllm.rules.deployment import VllmDeployment
from smokehouse.engines.vllm.rules.wheel import SAMPLER_VARIABLE
from smokehouse.hardware import cuda
from smokehouse.hardware.cuda import NVCC
from smokehouse.hardware.systems import numbers

_FIRST_BLACKWELL = 100


def _beyond_the_driver(deployment: VllmDeployment, release: str) -> str | None:
    """A driver loads machine code of its own major version of CUDA, or an earlier one."""
    needed = cuda.driver_for_runtime(numbers(release)[0])
    if numbers(release)[0] <= cuda.runtime_major(deployment.installation.versions):
        return None  # The driver rule says so of the runtime.
    if deployment.driver and cuda.is_older(deployment.driver, needed):
        return f"whose code needs driver {needed} or later. The driver is {deployment.driver}."
    return None


def torch_toolchain(deployment: VllmDeployment) -> Iterator[Finding]:
    """torch compiles some of its operators with NVRTC, at their first call."""
    target, torch = deployment.target, deployment.packages.get("torch")
    if not (torch and target.is_gpu):
        return
    nvrtcs = (p for p in deployment.packages.values() if p.name.startswith("nvidia-cuda-nvrtc"))
    major = (torch.build_info("cuda") or "").partition(".")[0]
    nvrtc = next((each for each in nvrtcs if each.version.startswith(f"{major}.")), None)
    if nvrtc and not cuda.toolkit_knows(nvrtc.version, target.capability):
        yield Finding(
            "toolchain",
            "warning",
            nvrtc.name,
            f"{nvrtc} cannot compile for {target}. torch needs it for operators such as prod and "
            "erfinv, which some models use.",
            "try a torch for a CUDA that knows the target.",
        )


def triton_toolchain(deployment: VllmDeployment) -> Iterator[Finding]:
    triton, target = deployment.package_for("triton"), deployment.target
    env = deployment.installation.stack.env
    brings_its_own = any(name.startswith("TRITON_PTXAS") for name in env)
    if not (triton and triton.facts and target.is_gpu) or brings_its_own:
        return
    # A vLLM that has the Triton backend runs torch.compile by default, with any backend.
    has_backend = deployment.wheel and deployment.wheel.backend_modules["triton"]
    is_needed = "triton" in deployment.backends or has_backend
    release = triton.build_info("ptxas")
    if target.capability >= _FIRST_BLACKWELL and triton.build_info("ptxas-blackwell") is not None:
        release = triton.build_info("ptxas-blackwell")
    own_ptxas = "let TRITON_PTXAS_PATH name a ptxas that does."
    if release and not cuda.toolkit_knows(release, target.capability):
        message = f"{triton} cannot compile for {target}: its ptxas is that of CUDA {release}."
        fix = f"try a torch whose Triton knows the target, or {own_ptxas}"
        yield Finding("toolchain", error_if(is_needed), triton.name, message, fix)
    elif release and (why := _beyond_the_driver(deployment, release)):
        message = f"{triton} compiles with the ptxas of CUDA {release}, {why}"
        fix = "upgrade the driver, or let TRITON_PTXAS_PATH name an earlier ptxas."
        yield Finding("toolchain", error_if(is_needed), triton.name, message, fix)
    elif not release and is_needed:
        message = f"The audit cannot find the CUDA release of the ptxas in {triton}."
        fix = f"waive the rule `layout` if it knows the target, or {own_ptxas}"
        yield Finding("layout", "warning", triton.name, message, fix)


def system_toolchain(deployment: VllmDeployment) -> Iterator[Finding]:
    """Triton compiles a Python extension of its own before its first kernel."""
    triton, compilers = deployment.package_for("triton"), deployment.installation.system.compilers
    if not (triton and deployment.target.is_gpu) or compilers is None:
        return
    has_backend = deployment.wheel and deployment.wheel.backend_modules["triton"]
    for name, package in (("gcc", "g++"), ("Python.h", "the Python's headers, as in python3-dev")):
        if name not in compilers:
            message = f"The image has no {name}, which {triton} needs before its first kernel."
            fix = f"add {package}."
            yield Finding("toolchain", error_if(has_backend), triton.name, message, fix)


def _samples_with_flashinfer(deployment: VllmDeployment) -> bool:
    is_default = deployment.server and deployment.server.build_info("flashinfer-sampler")
    written = deployment.installation.stack.env.get(SAMPLER_VARIABLE)
    return written != "0" if written else bool(is_default)


def flashinfer_toolchain(deployment: VllmDeployment) -> Iterator[Finding]:
    flashinfer = deployment.package_for("flashinfer")
    if not (flashinfer and deployment.target.is_gpu and deployment.flashinfer_compiles):
        return
    attends = "flashinfer" in deployment.backends
    if not (attends or _samples_with_flashinfer(deployment)):
        return
    use = "attention backend" if attends else "sampler"
    system = deployment.installation.system
    if system.nvcc and (why := _beyond_the_driver(deployment, system.nvcc)):
        message = f"FlashInfer's {use} is compiled by the nvcc of CUDA {system.nvcc}, {why}"
        fix = "let CUDA_HOME name a toolkit of torch's CUDA, or upgrade the driver."
        yield Finding("toolchain", error_if(attends), flashinfer.name, message, fix)
    if (compilers := system.compilers) is not None:
        if lacking := sorted({"nvcc", "g++"} - compilers):
            message = f"vLLM's {use} here is {flashinfer}, which compiles its kernels at run time."
            message += f" The image has no {' and no '.join(lacking)} where it looks."
            fix = f"install that, and set CUDA_HOME; or add {PREBUILT_FLASHINFER}."
            yield Finding("toolchain", error_if(attends), flashinfer.name, message, fix)
        return
    if nvcc := deployment.packages.get(NVCC):
        yield from _unfit_nvcc(deployment, nvcc, use)
        return
    if system.toolkit:
        if not cuda.toolkit_knows(system.toolkit, deployment.target.capability):
            message = (
                f"The toolkit, of CUDA {system.toolkit}, cannot compile for {deployment.target}, "
                f"which FlashInfer's {use} needs."
            )
            yield Finding("toolchain", "error", NVCC, message, "try a stack for a later CUDA.")
        return
    has_no_toolkit = system.is_complete and not (system.base and "nvcc" in system.base.programs)
    message = (
        f"vLLM's {use} here is {flashinfer}, which compiles its kernels at run time, and no wheel "
        "gives nvcc."
    )
    if not has_no_toolkit:
        message += " The system must have it."
    way_round = "choose another backend" if attends else f"set {SAMPLER_VARIABLE}=0"
    compiler = "`toolkit: true`" if deployment.installation.is_image else f"{NVCC} (CUDA 13)"
    fix = f"add {compiler} or {PREBUILT_FLASHINFER}, or {way_round}."
    yield Finding("toolchain", error_if(attends and has_no_toolkit), flashinfer.name, message, fix)


def _unfit_nvcc(deployment: VllmDeployment, nvcc: Package, use: str) -> Iterator[Finding]:
    # Outside our images nothing points at the wheel's nvcc, and the system's may be the one used.
    severity = error_if(deployment.installation.is_image)
    for name, role in cuda.PARTS_OF_NVCC.items():
        part = deployment.packages.get(name)
        if part and numbers(part.version)[:2] != numbers(nvcc.version)[:2]:
            runtime = deployment.packages.get("nvidia-cuda-runtime", nvcc)
            wanted = ".".join(runtime.version.split(".")[:2])
            yield Finding(
                "toolchain",
                severity,
                NVCC,
                f"{nvcc} does not match the {role} of {part}. FlashInfer's {use} cannot compile.",
                f"try {NVCC}, nvidia-cuda-crt and nvidia-nvvm at =={wanted}.*.",
            )
            break
    if nvcc.version and (why := _beyond_the_driver(deployment, nvcc.version)):
        message = f"FlashInfer's {use} is compiled by {nvcc}, {why}"
        yield Finding("toolchain", severity, NVCC, message, "upgrade the driver.")
    if nvcc.version and not cuda.toolkit_knows(nvcc.version, deployment.target.capability):
        message = f"{nvcc} cannot compile for {deployment.target}, which FlashInfer's {use} needs."
        yield Finding("toolchain", severity, NVCC, message, "try a stack for a CUDA that knows it.")
