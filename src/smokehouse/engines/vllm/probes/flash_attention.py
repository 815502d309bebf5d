"""FlashAttention 2's op has a schema and a CUDA kernel, and takes what vLLM's Python passes."""

from __future__ import annotations

import ast
import re
from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import (
    layout,
    libraries,
    module,
    not_found,
    simulate,
)
from smokehouse.probes.installed import (
    has_cuda_kernel,
    libraries_of,
    load_library,
    require,
    sources_mentioning,
)
from smokehouse.probes.outcome import Account, CannotTell, Mismatch
from smokehouse.run.protocol import Known

ROLE = "flash-attention-2"
_ONE_COMMIT = (
    "use a vLLM wheel whose Python and binaries come from one commit; "
    "VLLM_USE_PRECOMPILED mixes two."
)


def calls_to_op() -> list[tuple[str, str, ast.Call]]:
    """Each call in vLLM's source: its place, the op's name, and the call."""
    calls = []
    for op in layout()["ops"][ROLE]:
        spelled = "torch.ops." + op.replace("::", ".")
        for file, source in sources_mentioning("vllm", spelled):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == spelled:
                    calls.append((f"{file}:{node.lineno}", op, node))
    return calls


def mismatch(call: ast.Call, parameters: list[Any]) -> str | None:
    """Why the dispatcher would refuse this call, as far as the source shows."""
    if any(isinstance(a, ast.Starred) for a in call.args) or not all(k.arg for k in call.keywords):
        raise CannotTell("vLLM passes the op unpacked arguments, which cannot be counted.")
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
    if any("flash_attn" in file for file in libraries_of("vllm")):
        raise not_found("call to FlashAttention 2")
    for interface in layout()["modules"]["flash-attention"]:
        if any(sources_mentioning("vllm", interface)):
            require(interface)
            raise Mismatch(
                f"vLLM uses {interface}, but its wheel has no library there.", _ONE_COMMIT
            )
    if promised:
        raise CannotTell(
            "this vLLM has no FlashAttention of its own, and no probe reads another's."
        )
    return "this vLLM has no FlashAttention of its own, and none is promised."


def run(known: Known, is_promised: bool) -> str | Account:
    calls = calls_to_op()
    if not calls:
        return _without_a_call(is_promised)
    place, qualified, _ = calls[0]
    namespace, name = qualified.split("::")
    op = f"torch.ops.{namespace}.{name}"
    if not libraries(ROLE):
        if any(f"/{namespace}." in file for file in libraries_of("vllm")):
            raise not_found("library for FlashAttention 2")
        cause = f"{op} is missing: {place} calls it, but the vLLM wheel has no {namespace} library."
        raise Mismatch(cause, _ONE_COMMIT)
    for file, path in libraries(ROLE).items():
        try:
            load_library("vllm", file, path)
        except Mismatch as failure:
            raise Mismatch(f"{op} is missing: {failure}", failure.account.fix) from failure
    packet = getattr(getattr(require("torch").ops, namespace), name, None)
    if packet is None:
        raise Mismatch(f"{namespace} loads, but registers no {name}.", _ONE_COMMIT)
    if not has_cuda_kernel(qualified):
        raise Mismatch(f"{op} has a schema but no CUDA kernel.", "pin a CUDA build of vLLM.")
    parameters = packet.default._schema.arguments
    for place, _, call in calls:
        if problem := mismatch(call, parameters):
            raise Mismatch(f"{place} cannot call {op}: it {problem}.", _ONE_COMMIT)
    simulate(known.capability)
    module("flash-attention")
    text = f"{op} has a CUDA kernel and takes the {len(call.args)} arguments that vLLM passes."
    return Account(text, loads_backend="flash-attn")
