"""FlashAttention 2's op has a schema and a CUDA kernel, and takes what vLLM's Python passes."""

from __future__ import annotations

import ast
import re
from typing import Any

from .installed import has_cuda_kernel, libraries_of, load_library, require, sources_mentioning
from .outcome import Failed, NotRun
from .simulated_gpu import simulate

OP = "varlen_fwd"
INTERFACE = "vllm.vllm_flash_attn"
_CALLED = re.compile(rf"torch\.ops\.(_vllm_fa2_C|vllm_flash_attn_c)\.{OP}")  # today's, and 0.6's
_ONE_COMMIT = (
    "use a vLLM wheel whose Python and binaries come from one commit; "
    "VLLM_USE_PRECOMPILED mixes two."
)


def calls_to_op() -> list[tuple[str, str, ast.Call]]:
    """Each call in vLLM's source: its place, the op's namespace, and the call."""
    return [
        (f"{file}:{node.lineno}", found[1], node)
        for file, source in sources_mentioning("vllm", f".{OP}")
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and (found := _CALLED.fullmatch(ast.unparse(node.func)))
    ]


def mismatch(call: ast.Call, parameters: list[Any]) -> str | None:
    """Why the dispatcher would refuse this call, as far as the source shows."""
    if any(isinstance(a, ast.Starred) for a in call.args) or not all(k.arg for k in call.keywords):
        raise NotRun(f"vLLM passes {OP} unpacked arguments, which cannot be counted.")
    positional = [parameter.name for parameter in parameters if not parameter.kwarg_only]
    if len(call.args) > len(positional):
        return f"passes {len(call.args)} arguments, and the op takes {len(positional)}"
    passed = dict(zip(positional, call.args))
    for keyword in call.keywords:
        if keyword.arg in passed or keyword.arg not in {p.name for p in parameters}:
            return f"passes `{keyword.arg}`, which the op does not take there"
        passed[keyword.arg] = keyword.value
    for parameter in parameters:
        value = passed.get(parameter.name)
        if value is None and not parameter.has_default_value():
            return f"passes {len(passed)} arguments and leaves out `{parameter.name}`"
        if isinstance(value, ast.Constant) and not _fits(value.value, str(parameter.type)):
            return f"passes {value.value!r} as `{parameter.name}`, which is a {parameter.type}"
    return None


def _fits(literal: object, schema_type: str) -> bool:
    if literal is None:
        return schema_type.startswith("Optional") or schema_type == "Tensor"
    return not re.search("Tensor|Generator", schema_type)


def _without_a_call(promised: bool) -> str:
    """Early releases leave FlashAttention to another package, or do without."""
    if any(sources_mentioning("vllm", INTERFACE)):
        require(INTERFACE, "vllm")
        raise Failed(f"vLLM uses {INTERFACE}, but nothing there calls {OP}.", _ONE_COMMIT)
    if promised:
        raise NotRun("this vLLM has no FlashAttention of its own, and no probe reads another's.")
    return "this vLLM has no FlashAttention of its own, and none is promised."


def run(expect: dict[str, Any]) -> str:
    calls = calls_to_op()
    if not calls:
        return _without_a_call(expect["promised"])
    place, namespace, _ = calls[0]
    op = f"torch.ops.{namespace}.{OP}"
    libraries = {f: p for f, p in libraries_of("vllm").items() if f"/{namespace}." in f}
    if not libraries:
        cause = f"{op} is missing: {place} calls it, but the vLLM wheel has no {namespace} library."
        raise Failed(cause, _ONE_COMMIT)
    for file, path in libraries.items():
        try:
            load_library("vllm", file, path)
        except Failed as failure:
            raise Failed(f"{op} is missing: {failure}", failure.fix) from failure
    packet = getattr(getattr(require("torch", "torch").ops, namespace), OP, None)
    if packet is None:
        raise Failed(f"{namespace} loads, but registers no {OP}.", _ONE_COMMIT)
    if not has_cuda_kernel(f"{namespace}::{OP}"):
        raise Failed(f"{op} has a schema but no CUDA kernel.", "pin a CUDA build of vLLM.")
    parameters = packet.default._schema.arguments
    for place, _, call in calls:
        if problem := mismatch(call, parameters):
            raise Failed(f"{place} cannot call {op}: it {problem}.", _ONE_COMMIT)
    simulate(expect["capability"])
    require(INTERFACE, "vllm")
    return f"{op} has a CUDA kernel and takes the {len(call.args)} arguments that vLLM passes."
