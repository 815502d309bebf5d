"""The FlashAttention that vLLM takes on this card, on ragged sequences."""

from __future__ import annotations

import functools
from typing import Any

from smokehouse.engines.vllm.probes.installed_vllm import layout, libraries, module, not_found
from smokehouse.probes.forward.cases import DECODE, Batch, batch, judge, starts, tensor
from smokehouse.probes.installed import load_library, require
from smokehouse.probes.outcome import CannotTell, Mismatch
from smokehouse.run.protocol import Known

# What vLLM passes for plain causal attention, by the names in the ops' schemas.
_PLAIN = {
    "is_causal": True,
    "window_size_left": -1,
    "window_size_right": -1,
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


def by_schema(op: Any, batch: Batch, dtype: str, device: str, cap: float = 0.0) -> Any:
    """The op itself, with none of vLLM's Python. Its schema differs from release to release."""
    given = {**_PLAIN, **_arguments(batch, dtype, device), "softcap": cap}
    arguments = []
    for parameter in op.default._schema.arguments:
        if parameter.name not in given and not str(parameter.type).startswith("Optional"):
            raise CannotTell(f"the op takes `{parameter.name}`, which this probe does not know.")
        arguments.append(given.get(parameter.name))
    return op(*arguments)[0]


def _by_interface(version: int, batch: Batch, dtype: str, device: str) -> Any:
    """From version 4 on it is Python that compiles at its first call, and has no op."""
    attend = module("flash-attention").flash_attn_varlen_func
    return attend(**_arguments(batch, dtype, device), causal=True, fa_version=version)


def load_op(role: str) -> Any:
    if not (own := libraries(role)):
        raise Mismatch(f"the vLLM wheel has no library for {role}.", "pin a wheel of a full build.")
    for file, path in own.items():
        load_library("vllm", file, path)
    ops = require("torch").ops
    for qualified in layout()["ops"][role]:
        namespace, name = qualified.split("::")
        if op := getattr(getattr(ops, namespace), name, None):
            return op
    raise not_found(f"op for {role}")


def declines_soft_cap(error: Exception, dtype: str, known: Known) -> bool:
    """Whether the op raises this very error when it is given a cap, and works without one."""
    role = f"flash-attention-{known.flash_attention}"
    if role not in layout()["ops"]:
        return False
    errors = []
    for cap in (2.0, 0.0):  # A card that has crashed fails the second call too.
        try:
            by_schema(load_op(role), batch(DECODE), dtype, "cuda", cap).cpu()
        except Exception as raised:  # noqa: BLE001 - whatever the op raises
            errors.append((cap, repr(raised)))
    return errors == [(2.0, repr(error))]


def run(known: Known) -> str:
    version = known.flash_attention or 2
    role = f"flash-attention-{version}"
    if role in layout()["ops"]:
        attend = functools.partial(by_schema, load_op(role))
    else:
        attend = functools.partial(_by_interface, version)
    return judge(f"FlashAttention {version}", attend, known)
