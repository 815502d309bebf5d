"""Weights as FP8, AWQ, GPTQ and compressed-tensors store them, and the values that those mean."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from smokehouse.probes.outcome import CannotTell

from .cutting import Config
from .model import rounded

Tensors = dict[str, Any]
_OF_A_LAYER = re.compile(r"(?!.*vis(ion|ual)).*\.(layers|h)\.\d+\..*\.weight")
_NEVER_QUANTIZED = re.compile(r"\.(gate|router|router\.proj|shared_expert_gate)$")
_LISTS_OF_PLAIN = ("modules_to_not_convert", "ignored_layers", "ignore")
_LARGEST_FP8 = 448
_LARGEST_ACTIVATION = 32  # which a fixed scale leaves room for
_ORDER_OF_AWQ = [0, 2, 4, 6, 1, 3, 5, 7]


class Codes(NamedTuple):
    """Of a matrix of outputs by inputs. The scales and the zero points are by block."""

    codes: Any
    scales: Any
    zeros: Any
    meaning: Any


def _spread(by_block: Any, block: tuple[int, int], shape: Any) -> Any:
    whole = by_block.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return whole[: shape[0], : shape[1]]


def _coded(
    weight: Any, block: tuple[int, int], bits: int | None = None, is_symmetric: bool = True
) -> Codes:
    """As fp8 without `bits`. Scales and zero points vary, so that one in a wrong place tells."""
    weight = weight.float()
    block = (block[0] or len(weight), block[1] if block[1] > 0 else weight.shape[1])
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    middle = 2 ** (bits - 1) if bits else _LARGEST_FP8
    scales = rounded(largest / middle * (1 + torch.rand_like(largest)), 8)
    zeros = torch.full_like(scales, middle)
    if not is_symmetric:
        zeros += torch.randint_like(zeros, -2, 2)
    factors, offsets = (_spread(each, block, weight.shape) for each in (scales, zeros))
    if not bits:
        codes = (weight / factors).clamp(-middle, middle).to(torch.float8_e4m3fn)
        return Codes(codes, scales, None, codes.float() * factors)
    codes = ((weight / factors).round() + offsets).clamp(0, 2**bits - 1)
    return Codes(codes, scales, zeros, (codes - offsets) * factors)


def _packed(codes: Any, bits: int) -> Any:
    """Along each row, the lowest bits first."""
    shifted = codes.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(2).int()


def _fp8(weight: Any, settings: Config) -> tuple[Tensors, Any]:
    block = settings.get("weight_block_size")
    codes, scales, _, meaning = _coded(weight, block or (0, 0))
    stored = {"weight_scale_inv": scales} if block else {"weight_scale": scales.squeeze()}
    if settings.get("activation_scheme") == "static":
        stored["input_scale"] = torch.tensor(_LARGEST_ACTIVATION / _LARGEST_FP8)
    return {"weight": codes, **stored}, meaning


def _awq(weight: Any, settings: Config) -> tuple[Tensors, Any]:
    _require(settings.get("bits") == 4 and str(settings.get("version", "gemm")).lower() == "gemm")
    codes, scales, zeros, meaning = _coded(weight, (1, settings["group_size"]), 4, False)

    def packed(values: Any) -> Any:
        return _packed(values.T.unflatten(1, (-1, 8))[..., _ORDER_OF_AWQ].flatten(1), 4)

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T.half()}, meaning


def _gptq(weight: Any, settings: Config) -> tuple[Tensors, Any]:
    bits, size = settings["bits"], settings["group_size"]
    _require(bits in (4, 8) and settings.get("checkpoint_format", "gptq") == "gptq")
    _require(not (settings.get("dynamic") or settings.get("lm_head")))
    codes, scales, zeros, meaning = _coded(weight, (1, size), bits, settings.get("sym", True))
    inputs = weight.shape[1]
    # Layers that a server joins have the same order, since they have the same inputs.
    shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    order = shuffled if settings.get("desc_act") else torch.arange(inputs)
    stored = {
        "qweight": _packed(codes[:, order], bits).T,
        "qzeros": _packed(zeros.T - 1, bits),
        "scales": scales.T.half(),
        "g_idx": (order // (size if size > 0 else inputs)).int(),
    }
    return stored, meaning[:, order]


def _compressed(weight: Any, settings: Config) -> tuple[Tensors, Any]:
    groups = list(settings.get("config_groups", {}).values())
    _require(len(groups) == 1 and groups[0]["targets"] == ["Linear"])
    _require(not any(map(settings.get, ("kv_cache_scheme", "sparsity_config", "transform_config"))))
    of_weights, of_inputs = groups[0]["weights"], groups[0].get("input_activations") or {}
    bits, is_float = of_weights["num_bits"], of_weights["type"] == "float"
    is_packed = settings.get("format") == "pack-quantized"
    _require(bits == 8 or (bits == 4 and is_packed and not is_float))
    _require(of_inputs.get("num_bits", 8) == 8 and of_weights.get("symmetric", True))
    _require(of_weights.get("actorder") not in (True, "group", "dynamic"))
    blocks = {"tensor": (0, 0), "channel": (1, 0), "group": (1, of_weights.get("group_size"))}
    block = blocks.get(of_weights["strategy"]) or of_weights["block_structure"]
    codes, scales, zeros, meaning = _coded(weight, block, None if is_float else bits)
    stored = {"weight_scale": scales.flatten() if block == (0, 0) else scales}
    if is_packed:
        stored |= {
            "weight_packed": _packed(codes, bits),
            "weight_shape": torch.tensor(weight.shape),
        }
    else:
        stored["weight"] = codes if is_float else (codes - zeros.max()).to(torch.int8)
    if of_inputs and not of_inputs.get("dynamic"):
        _require(of_inputs["type"] == "float")
        stored["input_scale"] = torch.tensor([_LARGEST_ACTIVATION / _LARGEST_FP8])
    return stored, meaning


_METHODS: dict[str, Callable[[Any, Config], tuple[Tensors, Any]]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
}


def _require(is_known: object) -> None:
    if not is_known:
        raise CannotTell("no weights can be made in this form of its quantization.")


def _is_left_plain(module: str, settings: Config) -> bool:
    for pattern in (each for key in _LISTS_OF_PLAIN for each in settings.get(key) or ()):
        if pattern.startswith("re:") and re.match(pattern[3:], module):
            return True
        if f".{pattern}." in f".{module}." or fnmatch.fnmatchcase(module, pattern):
            return True
    return bool(_NEVER_QUANTIZED.search(module))


def has_eight_bit_inputs(settings: Config) -> bool:
    groups = settings.get("config_groups", {}).values()
    return settings.get("quant_method") == "fp8" or any(g.get("input_activations") for g in groups)


def require_known(settings: Config) -> None:
    if settings and (method := settings.get("quant_method")) not in _METHODS:
        raise CannotTell(f"no weights can be made in its quantization, {method}.")


def quantized(weights: Tensors, settings: Config) -> tuple[Tensors, Tensors]:
    """What a checkpoint stores, and what it means."""
    stored, meant = dict(weights), dict(weights)
    for name, weight in weights.items() if settings else ():
        module = name.removesuffix(".weight")
        if (
            weight.dim() == 2
            and _OF_A_LAYER.fullmatch(name)
            and not _is_left_plain(module, settings)
        ):
            parts, meaning = _METHODS[settings["quant_method"]](stored.pop(name), settings)
            stored |= {f"{module}.{part}": values.contiguous() for part, values in parts.items()}
            meant[name] = meaning.contiguous()
    return stored, {name: weight.float() for name, weight in meant.items()}
