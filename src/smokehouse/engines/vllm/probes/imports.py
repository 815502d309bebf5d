"""vLLM's Python imports, as it would on the target."""

from __future__ import annotations

import ast
import importlib.metadata
import inspect
from pathlib import Path

from smokehouse.engines.vllm.probes.installed_vllm import module, not_found, simulate, sources_of
from smokehouse.portable import elf
from smokehouse.probes.installed import libraries_of, require, sources_mentioning
from smokehouse.probes.outcome import Mismatch
from smokehouse.run.protocol import Known

WRAPPERS = ("BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper")


def device(known: Known) -> str:
    """torch and vLLM are built for the kind of device, and the CUDA, that the stack names."""
    torch = require("torch")
    cuda = torch.version.cuda
    libraries = filter(Path.is_file, libraries_of("vllm").values())
    needs = {name for path in libraries for name in elf.needed_libraries(path)}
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
        message = f"torch {torch.__version__} is built for CUDA {cuda}, not {known.cuda}."
        fix = f'write `cuda: "{cuda}"`, or pin a torch that was built for CUDA {known.cuda}.'
        raise Mismatch(message, fix)
    return f"torch {torch.__version__} and vLLM are {f'CUDA {cuda}' if cuda else 'CPU'} builds."


def _swallowed_error(source: bytes, name: str) -> Exception | None:
    """Run the imports that the module guards with `try` again, this time unguarded."""
    guarded = [node for node in ast.parse(source).body if isinstance(node, ast.Try)]
    for block in guarded:
        imports = [node for node in block.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        if not any(wrapper in ast.unparse(block) for wrapper in WRAPPERS):
            continue
        code = compile(ast.Module(list(imports), []), name, "exec")
        try:
            exec(code, {"__package__": name.rpartition(".")[0]})
        except Exception as error:  # noqa: BLE001 - whatever vLLM swallowed
            return error
    return None


def flashinfer_wrappers(known: Known) -> str:
    """FlashInfer's wrappers are real classes in vLLM's backend, which may swallow the error."""
    sources = sources_of("flashinfer", "backends")
    backends = {name: path.read_bytes() for name, path in sources.items()}
    if not backends and not any(sources_mentioning("vllm", WRAPPERS[0])):
        fix = "pin a vLLM that has one, or take FlashInfer out of the stack."
        raise Mismatch("this vLLM has no FlashInfer backend.", fix)
    if not any(WRAPPERS[0].encode() in source for source in backends.values()):
        raise not_found("use of FlashInfer's wrappers")
    simulate(known.capability)
    seen = []
    for name, source in backends.items():
        try:
            backend = require(name)
        except Mismatch as failure:
            raise Mismatch(f"vLLM cannot get FlashInfer's wrappers: {failure}") from failure
        for wrapper in (each for each in WRAPPERS if each.encode() in source):
            value = getattr(backend, wrapper, None)
            if not (inspect.isclass(value) and value.__module__.startswith("flashinfer")):
                symptom = f"vLLM sees {wrapper} as {value!r}"
                if cause := _swallowed_error(source, name):
                    raise Mismatch(f"{symptom}.") from cause
                raise Mismatch(f"{symptom}.", "pin the FlashInfer that this vLLM declares.")
            seen.append(wrapper)
    return f"vLLM sees {' and '.join(dict.fromkeys(seen))} as FlashInfer's classes."


def triton_backend(known: Known) -> str:
    """vLLM's Triton attention backend imports, where it is promised."""
    simulate(known.capability)
    triton = require("triton")  # vLLM puts a placeholder in the place of a broken one
    backend = module("triton", "backends")
    return f"{backend.__name__} imports, with Triton {triton.__version__}."


def server(known: Known) -> str:
    """The OpenAI server module imports, and so does the command that the image starts."""
    if not (servers := list(sources_of("server"))):
        raise not_found("server")
    servers += sources_of("serve-command")
    scripts = importlib.metadata.distribution("vllm").entry_points
    commands = [script.module for script in scripts if script.name == "vllm"]
    simulate(known.capability)
    for name in (*servers, *commands):
        require(name)
    return f"{servers[0]} imports."
