"""Seeded weights for a model that was cut down, on which every part of it tells in the result."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from smokehouse.probes.outcome import CannotTell

from .cutting import Config
from .model import built, layers_of, loaded, rounded
from .quantizing import quantized

_MOST_WEIGHTS = 400_000_000
_SPREAD = 2  # of the logits, and of attention's scores, which is sharp enough to show a wrong mask
_FILE = "model.safetensors"


def _inputs_of(owner: Any, weight: Any) -> float:
    if type(owner).__name__ == "Conv1D":  # GPT-2's, which is a transposed Linear
        return float(len(weight))
    if isinstance(owner, (torch.nn.Linear, torch.nn.modules.conv._ConvNd)) or weight.dim() == 2:
        return float(weight[0].numel())
    return math.sqrt(weight[0].numel())  # Experts' matrices may lie either way.


def _draw(model: Any) -> None:
    """A matrix keeps the size of what goes through it. A vector stays near its first value."""
    for owner in model.modules():
        own = [*owner.parameters(recurse=False)]
        own += [
            value for name, value in owner.named_buffers(recurse=False) if name.endswith("bias")
        ]
        for weight in (each for each in own if each.is_floating_point()):
            if weight.dim() > 1:
                weight.normal_(0, _inputs_of(owner, weight) ** -0.5)
            else:
                weight.add_(0.1 * torch.randn_like(weight))


def _sharpen(attention: Any) -> None:
    size = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", None)
    scale = getattr(attention, "scaling", None)
    if not (size and isinstance(scale, float)):
        return
    gain = _SPREAD / (scale * size**0.5)
    for name in ("q_norm", "q_layernorm", "q_b_proj", "q_proj"):  # The last that a query meets.
        if (weight := getattr(getattr(attention, name, None), "weight", None)) is not None:
            is_added_to_one = weight.dim() == 1 and weight.mean() < 0.5
            weight.mul_(gain).add_((gain - 1) * is_added_to_one)
            return


def _seeded(config: Config) -> Any:
    with torch.device("meta"):
        if (count := built(config).num_parameters()) > _MOST_WEIGHTS:
            raise CannotTell(f"cut down, it still has {count:,} weights.")
    torch.manual_seed(0)
    model = built(config)
    _draw(model)
    for part in model.modules():
        _sharpen(part)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    if head is not None:
        head.weight.mul_(_SPREAD)
    if head is None or head.weight is not embedding:
        embedding.normal_()
        return model
    # With mixed signs in the last norm, a token's own embedding no longer chooses the next token.
    inner = {id(weight) for layer in layers_of(model).values() for weight in layer.parameters()}
    for name, weight in model.named_parameters():
        if id(weight) not in inner and weight.shape == embedding.shape[1:] and "bias" not in name:
            weight.sub_(2 * torch.randint_like(weight, 2))
    return model


def _exact_in_any_dtype(values: Any) -> Any:
    if not values.is_floating_point():
        return values
    return rounded(values, 8).masked_fill(values.abs() < 2**-14, 0).bfloat16()


def write_weights(config: Config, folder: Path) -> Any:
    """In the layout and the quantization of the model's makers. Gives the judge's own model."""
    with tempfile.TemporaryDirectory() as draft:
        _seeded(config).save_pretrained(draft)
        plain = {name: _exact_in_any_dtype(w) for name, w in load_file(Path(draft, _FILE)).items()}
        stored, meant = quantized(plain, config.get("quantization_config") or {})
        save_file(stored, folder / _FILE, {"format": "pt"})
        Path(draft, _FILE).unlink()
        save_file(meant, Path(draft, _FILE), {"format": "pt"})
        return loaded(Path(draft), config)
