"""`isa`: a CPU build holds the library that each target's hosts will pick, built for their ISA."""

from collections.abc import Iterator

from smokehouse.audit.findings import Finding
from smokehouse.audit.package import POLICY
from smokehouse.engines.vllm.layout import LIBRARIES
from smokehouse.engines.vllm.rules.deployment import VllmDeployment

_ALL_THREE = "try a build with all three CPU libraries, or a plain version to build one."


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
