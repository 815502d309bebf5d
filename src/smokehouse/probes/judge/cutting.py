"""A configuration, cut down to a model that a virtual card computes in seconds.

Counts and widths shrink. The size of a head, the ratio of query heads to key heads, the experts
that a token takes and every setting stay as the user's file has them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable
from typing import Any

from smokehouse.probes.outcome import CannotTell

Config = dict[str, Any]
VOCABULARY, WINDOW = 1024, 64
_MOST_LAYERS = 16
_ALIGNMENT = 128  # of a width, which is also that of quantized groups
_NARROWEST = 512

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HIDDEN = ("hidden_size", "n_embd", "d_model")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_OTHER_HEADS = (
    *("num_global_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"),
    *("mamba_n_heads", "mamba_num_heads", "num_heads", "mamba_n_groups", "n_groups"),
)
_INNER = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp")
_INNER_OF_EXPERTS = (
    *("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    "moe_shared_expert_intermediate_size",
)
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk")
_PERIODS = ("sliding_window_pattern", "_sliding_window_pattern", "full_attention_interval")
# What a configuration may leave to its class, and which must then be written out to be cut.
SIZES = (
    _LAYERS,
    _HIDDEN,
    _HEADS,
    _KEY_HEADS,
    _INNER,
    _EXPERTS,
    ("vocab_size",),
    ("sliding_window",),
)


def text_of(config: Config) -> Config:
    """The part that describes the language model."""
    return config.get("text_config") or config


def _present(config: Config, *keys: str) -> list[str]:
    return [key for key in keys if type(config.get(key)) is int and config[key] > 0]


def _value(config: Config, keys: tuple[str, ...], default: int = 0) -> int:
    return next((config[key] for key in _present(config, *keys)), default)


def _at_most(config: Config, keys: tuple[str, ...], most: int) -> None:
    config.update({key: min(config[key], most) for key in _present(config, *keys)})


def has_experts(config: Config) -> bool:
    return _value(text_of(config), _EXPERTS) > 1


def _fewer_heads(text: Config, cards: int, block: int) -> None:
    """All that goes by the number of heads is divided alike, so every ratio stays."""
    hidden, heads = _value(text, _HIDDEN), _value(text, _HEADS, 1)
    counts = [key for key in _present(text, *_HEADS, *_KEY_HEADS, *_OTHER_HEADS) if text[key] > 1]
    head = _value(text, ("head_dim", "v_head_dim"))
    is_width_free = head and head * heads != hidden and not any("expand" in key for key in text)

    query = _value(text, ("qk_nope_head_dim",)) + _value(text, ("qk_rope_head_dim",))
    sizes = {heads: query or head or hidden // heads}
    sizes.setdefault(_value(text, _KEY_HEADS, heads), head or hidden // heads)

    def fits(factor: int) -> bool:
        widths = (max(1, count // factor // cards) * size for count, size in sizes.items())
        if any(width % block for width in widths):  # No card may get a part of a block.
            return False
        if any(text[key] % factor for key in counts) or heads % (factor * cards):
            return False
        if (
            _value(text, _KEY_HEADS, heads) == factor
        ):  # With one, any query head finds the right one.
            return False
        is_aligned = hidden % (factor * math.gcd(hidden, _ALIGNMENT * cards)) == 0
        return bool(is_width_free or (is_aligned and hidden // factor >= _NARROWEST))

    factor = max(filter(fits, range(2, heads + 1)), default=1)
    text.update({key: text[key] // factor for key in counts})
    width = hidden // factor
    if is_width_free:
        step = math.lcm(heads // factor, _ALIGNMENT)
        width = min(hidden, math.ceil(_NARROWEST / step) * step)
    for key in _present(text, *_HIDDEN, "word_embed_proj_dim"):
        text[key] = width if text[key] == hidden else text[key]


def _shorter_period(text: Config) -> None:
    """Where one layer in six is of another kind, one in two becomes so."""
    by_layer = [
        key
        for key in text
        if isinstance(text[key], list) and len(text[key]) == _value(text, _LAYERS)
    ]
    kinds = list(dict.fromkeys(text.get("layer_types") or ()))
    if by_layer == ["layer_types"] and len(kinds) == 2:
        text["layer_types"] = [kinds[number % 2] for number in range(len(text["layer_types"]))]
    elif by_layer:
        return
    _at_most(text, _PERIODS, 2)


def _narrow(text: Config, cards: int, block: int) -> None:
    _fewer_heads(text, cards, block)
    _shorter_period(text)
    _at_most(text, _INNER, max(_NARROWEST, _ALIGNMENT * cards))
    _at_most(text, _INNER_OF_EXPERTS, _ALIGNMENT * cards)
    groups, chosen = _value(text, ("n_group",), 1), _value(text, _CHOSEN_EXPERTS, 8)
    _at_most(text, _EXPERTS, 2 ** math.ceil(math.log2(max(8, 2 * chosen, 4 * groups, cards))))
    _at_most(text, ("vocab_size", "vocab_size_per_layer_input"), VOCABULARY)
    _at_most(text, ("sliding_window", "attention_chunk_size"), WINDOW)  # so that prompts pass it
    _at_most(text, ("first_k_dense_replace",), 1)
    if _value(text, ("max_window_layers",)) < _value(text, _LAYERS):
        _at_most(text, ("max_window_layers",), 1)


def _narrowed(config: Config, cards: int) -> Config:
    config = copy.deepcopy(config)
    text = text_of(config)
    hidden = _value(text, _HIDDEN)
    blocks = (config.get("quantization_config") or {}).get("weight_block_size")
    _narrow(text, cards, max(blocks or [1]))
    towers = [config[key] for key in ("vision_config", "audio_config") if config.get(key)]
    for tower in towers:  # They are built, and never run.
        tower.setdefault("depth" if "depth" in tower else "num_hidden_layers", 2)
        _at_most(tower, ("depth", "encoder_layers", *_LAYERS), 2)
        tower.update({key: [] for key in tower if key.endswith("_indexes")})
    for part in (config, *towers):
        for key in _present(part, "out_hidden_size", *_HIDDEN * (part is config)):
            part[key] = _value(text, _HIDDEN) if part[key] == hidden else part[key]
    for part in (config, text):  # An embedding keeps a row for its padding.
        _at_most(part, ("pad_token_id", "bos_token_id", "eos_token_id"), VOCABULARY - 1)
        if isinstance(part.get("eos_token_id"), list):
            part["eos_token_id"] = VOCABULARY - 1
    return config


def _first_layers(config: Config, count: int) -> Config:
    config = copy.deepcopy(config)
    text = text_of(config)
    total = _value(text, _LAYERS)
    for key, value in text.items():
        is_of_layers = (
            key.endswith(("_layers", "_layer_indices", "_idxs")) and key != "no_rope_layers"
        )
        if isinstance(value, list) and is_of_layers and all(type(each) is int for each in value):
            text[key] = [layer for layer in value if layer < count]
        elif isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern")):
            text[key] = value[:count] if len(value) == total and key != "architectures" else value
    _at_most(text, _LAYERS, count)
    _at_most(text, ("num_kv_shared_layers",), count // 2)
    return config


def cut_down(config: Config, cards: int, kinds_in: Callable[[Config], set[Hashable]]) -> Config:
    """It keeps the fewest first layers that have one of each kind."""
    narrow = _narrowed(config, cards)
    wanted, total = kinds_in(narrow), _value(text_of(narrow), _LAYERS)
    for count in range(min(total, max(2, cards)), min(total, _MOST_LAYERS) + 1):
        if kinds_in(shorter := _first_layers(narrow, count)) >= wanted:
            return shorter
    raise CannotTell(f"its first {_MOST_LAYERS} layers do not have one of each kind.")
