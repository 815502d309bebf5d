"""torch and vLLM are built for the kind of device, and the CUDA, that the stack names."""

from __future__ import annotations

from smokehouse.portable import elf
from smokehouse.probes.installed import libraries_of, require
from smokehouse.probes.outcome import Mismatch
from smokehouse.run.protocol import Known


def run(known: Known) -> str:
    torch = require("torch")
    cuda = torch.version.cuda
    needs = {
        n for p in libraries_of("vllm").values() if p.is_file() for n in elf.needed_libraries(p)
    }
    vllm_is_cuda = any(name.startswith(("libcuda", "libtorch_cuda")) for name in needs)
    for_gpu = bool(known.capability)
    for package, is_cuda in (("torch", bool(cuda)), ("vllm", vllm_is_cuda)):
        if is_cuda != for_gpu:
            kind = "CUDA" if for_gpu else "CPU"
            raise Mismatch(
                f"{package} is {'a' if is_cuda else 'no'} CUDA build, "
                f"and the target is a {'GPU' if for_gpu else 'CPU'}.",
                f"pin a {kind} build of {package}, or change the stack's `targets`.",
            )
    if cuda and known.cuda not in (None, cuda):
        raise Mismatch(
            f"torch {torch.__version__} is built for CUDA {cuda}, not {known.cuda}.",
            f'write `cuda: "{cuda}"`, or pin a torch that was built for CUDA {known.cuda}.',
        )
    return f"torch {torch.__version__} and vLLM are {f'CUDA {cuda}' if cuda else 'CPU'} builds."
