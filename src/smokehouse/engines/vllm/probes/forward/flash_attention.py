"""The FlashAttention that vLLM takes on this card, on ragged sequences."""

from __future__ import annotations

import functools
from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import layout, libraries, module, not_found
from smokehouse.probes.forward.cases import Batch, judge, starts, tensor
from smokehouse.probes.installed import load_library, require
from smokehouse.probes.outcome import Failed, NotRun

# What vLLM passes for plain causal attention, by the names in the ops' schemas.
_PLAIN = {
    "is_causal": True,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "p_dropout": 0.0,
    "zero_tensors": False,
    "return_softmax": False,
    "is_rotary_interleaved": True,
    "num_splits": 0,
    "sm_margin": 0,
    "cp_world_size": 1,
    "cp_rank": 0,
}


def _arguments(batch: Batch, dtype: str, device: str) -> dict[str, Any]:
    return {
        **{name: tensor(getattr(batch, name), dtype, device) for name in "qkv"},
        "cu_seqlens_q": tensor(starts(batch.q_lengths), "int32", device),
        "cu_seqlens_k": tensor(starts(batch.kv_lengths), "int32", device),
        "max_seqlen_q": max(batch.q_lengths),
        "max_seqlen_k": max(batch.kv_lengths),
        "softmax_scale": batch.scale,
    }


def by_schema(op: Any, batch: Batch, dtype: str, device: str) -> Any:
    """The op itself, with none of vLLM's Python. Its schema differs from release to release."""
    known = {**_PLAIN, **_arguments(batch, dtype, device)}
    arguments = []
    for parameter in op.default._schema.arguments:
        if parameter.name not in known and not str(parameter.type).startswith("Optional"):
            raise NotRun(f"the op takes `{parameter.name}`, which this probe does not know.")
        arguments.append(known.get(parameter.name))
    return op(*arguments)[0]


def _by_interface(version: int, batch: Batch, dtype: str, device: str) -> Any:
    """From version 4 on it is Python that compiles at its first call, and has no op."""
    attend = module("flash-attention").flash_attn_varlen_func
    return attend(**_arguments(batch, dtype, device), causal=True, fa_version=version)


def load_op(role: str) -> Any:
    if not (own := libraries(role)):
        raise Failed(f"the vLLM wheel has no library for {role}.", "pin a wheel of a full build.")
    for file, path in own.items():
        load_library("vllm", file, path)
    ops = require("torch", "torch").ops
    for qualified in layout()["ops"][role]:
        namespace, name = qualified.split("::")
        if op := getattr(getattr(ops, namespace), name, None):
            return op
    raise not_found(f"op for {role}")


def run(expect: dict[str, Any]) -> str:
    version = expect.get("flash_attention") or 2
    role = f"flash-attention-{version}"
    if role in layout()["ops"]:
        attend = functools.partial(by_schema, load_op(role))
    else:
        attend = functools.partial(_by_interface, version)
    return judge(f"FlashAttention {version}", attend, expect)
