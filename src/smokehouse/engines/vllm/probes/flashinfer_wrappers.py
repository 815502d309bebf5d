"""FlashInfer's wrappers are real classes in vLLM's backend module, which may swallow the error."""

from __future__ import annotations

import ast
import inspect

from smokehouse.engines.vllm.probes.installed_vllm import not_found, simulate, sources_of
from smokehouse.probes.installed import require, sources_mentioning
from smokehouse.probes.outcome import Mismatch
from smokehouse.run.protocol import Known

WRAPPERS = ("BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper")
PACKAGE = "flashinfer"


def _swallowed_error(source: bytes, module: str) -> Exception | None:
    """Run the imports that the module guards with `try` again, this time unguarded."""
    guarded = [node for node in ast.parse(source).body if isinstance(node, ast.Try)]
    for block in guarded:
        imports = [node for node in block.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        if not any(wrapper in ast.unparse(block) for wrapper in WRAPPERS):
            continue
        code = compile(ast.Module(list(imports), []), module, "exec")
        try:
            exec(code, {"__package__": module.rpartition(".")[0]})
        except Exception as error:  # noqa: BLE001 - whatever vLLM swallowed
            return error
    return None


def run(known: Known) -> str:
    backends = {
        name: path.read_bytes() for name, path in sources_of("flashinfer", "backends").items()
    }
    if not backends and not any(sources_mentioning("vllm", WRAPPERS[0])):
        raise Mismatch(
            "this vLLM has no FlashInfer backend.",
            "pin a vLLM that has one, or take FlashInfer out of the stack.",
        )
    if not any(WRAPPERS[0].encode() in source for source in backends.values()):
        raise not_found("use of FlashInfer's wrappers")
    simulate(known.capability)
    seen = []
    for name, source in backends.items():
        try:
            module = require(name)
        except Mismatch as failure:
            raise Mismatch(f"vLLM cannot get FlashInfer's wrappers: {failure}") from failure
        for wrapper in (each for each in WRAPPERS if each.encode() in source):
            value = getattr(module, wrapper, None)
            if not (inspect.isclass(value) and value.__module__.startswith(PACKAGE)):
                symptom = f"vLLM sees {wrapper} as {value!r}"
                if cause := _swallowed_error(source, name):
                    raise Mismatch(f"{symptom}.") from cause
                raise Mismatch(f"{symptom}.", "pin the FlashInfer that this vLLM declares.")
            seen.append(wrapper)
    return f"vLLM sees {' and '.join(dict.fromkeys(seen))} as FlashInfer's classes."
