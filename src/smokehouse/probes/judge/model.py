"""A model as Transformers builds it, and the ways in which it is changed to learn from it."""

from __future__ import annotations

import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from smokehouse.portable.model_files import CONFIG
from smokehouse.probes.outcome import CannotTell

from .cutting import SIZES, Config, text_of

NAME = f"Transformers {transformers.__version__}"
_NOT_OF_TEXT = re.compile(r"vis(ion|ual)|audio|image|mtp|projector|connector")
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 11}  # A GPU may take TF32 for that.
_BITS_OF_FP8 = 4


def _settings(config: Config) -> Any:
    folder = Path(tempfile.mkdtemp())
    plain = {key: config[key] for key in config if key not in ("quantization_config", "auto_map")}
    (folder / CONFIG).write_text(json.dumps(plain), encoding="utf-8")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def class_of(config: Config) -> Any:
    name = next(iter(config.get("architectures") or ()), "")
    if not hasattr(transformers, name) or config["model_type"] not in transformers.CONFIG_MAPPING:
        raise CannotTell(f"{NAME} does not know {name or 'which class it is of'}.")
    return getattr(transformers, name)


def built(config: Config) -> Any:
    """In float32, with Transformers' own first weights."""
    model = class_of(config)._from_config(_settings(config), attn_implementation="eager")
    return model.float().eval()


def loaded(folder: Path, config: Config) -> Any:
    options = {"config": _settings(config), "attn_implementation": "eager"}
    model, report = class_of(config).from_pretrained(folder, output_loading_info=True, **options)
    if lacking := [name for name in report["missing_keys"] if "pooler" not in name]:
        raise CannotTell(f"{NAME} misses {min(lacking)} among its weights.")
    return model.float().eval()


def with_sizes_written_out(config: Config) -> Config:
    class_of(config)
    defaults, config = _settings(config).get_text_config().to_dict(), copy.deepcopy(config)
    text = text_of(config)
    for spellings in SIZES:
        if not any(key in text for key in spellings):
            text.update({key: defaults[key] for key in spellings if defaults.get(key)})
    return config


def layers_of(model: Any) -> dict[str, Any]:
    """Those that text goes through, by name."""
    layers: dict[str, Any] = {}
    for name, module in model.named_modules():
        is_inner = any(name.startswith(f"{outer}.") for outer in layers)
        if isinstance(module, torch.nn.ModuleList) and not (is_inner or _NOT_OF_TEXT.search(name)):
            layers.update({f"{name}.{number}": layer for number, layer in module.named_children()})
    return layers


def _kind_of(layer: Any) -> Hashable:
    """Its parts and their switches. A number may be the layer's own, so its value is left out."""
    marks: list[object] = [tuple(weight.shape) for weight in layer.parameters()]
    for part in layer.modules():
        settings = {name: value for name, value in vars(part).items() if name[0] != "_"}
        marks += [type(part).__name__, *(name for name in settings if settings[name] is None)]
        marks += [value for value in settings.values() if isinstance(value, str)]
        marks += [name for name in settings if name.startswith(("is_", "use_")) and settings[name]]
    return tuple(marks)


def kinds_in(config: Config) -> set[Hashable]:
    """There are none if Transformers refuses the configuration."""
    try:
        with torch.device("meta"):
            model = built(config)
    except (ValueError, LookupError):
        return set()
    # Some layers are told their kind only when they are called.
    named = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return {*map(_kind_of, layers_of(model).values()), *named}


def blocks_of(layers: dict[str, Any]) -> dict[str, Any]:
    """The parts of each layer that have a matrix, such as its attention."""
    parts = {
        f"{name}.{own}": part for name in layers for own, part in layers[name].named_children()
    }
    return {name: part for name, part in parts.items() if _matrices(part)}


def _matrices(block: Any) -> list[Any]:
    return [weight for weight in block.parameters() if weight.dim() > 1]


@contextlib.contextmanager
def spoiled(block: Any) -> Iterator[None]:
    """Each of its matrices has its columns moved by one."""
    for weight in _matrices(block):
        weight.data = weight.data.roll(1, -1)
    yield
    for weight in _matrices(block):
        weight.data = weight.data.roll(-1, -1)


def rounded(values: Any, bits: int) -> Any:
    if not (isinstance(values, torch.Tensor) and values.is_floating_point()):
        return values
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp((mantissa * 2**bits).round() / 2**bits, exponent)


@contextlib.contextmanager
def rounding(model: Any, dtype: str, has_eight_bits: bool) -> Iterator[None]:
    """Each part's result is rounded to the dtype. With eight bits, so are the layers' products."""
    bits, hooks = _SIGNIFICANT_BITS[dtype], []
    for part in model.modules():
        hooks.append(part.register_forward_hook(lambda _, __, result: rounded(result, bits)))
    for block in blocks_of(layers_of(model)).values() if has_eight_bits else ():
        hooks.append(block.register_forward_hook(lambda _, __, result: _coarse(result)))
    yield
    for hook in hooks:
        hook.remove()


def _coarse(result: Any) -> Any:
    if isinstance(result, tuple):
        return (rounded(result[0], _BITS_OF_FP8), *result[1:])
    return rounded(result, _BITS_OF_FP8)


def _without_one_setting(config: Config) -> Iterator[tuple[str, Config]]:
    """Those within another come before it, since they say more."""
    for key, value in config.items():
        if isinstance(value, dict) and key != "quantization_config":
            for inner, changed in _without_one_setting(value):
                yield f"{key}.{inner}", {**config, key: changed}
        yield key, {other: config[other] for other in config if other != key}


def variants(model: Any, config: Config) -> Iterator[tuple[str, Any]]:
    """The same weights in a model that lacks one setting, for each that they would still fit."""
    weights = model.state_dict()
    shapes = {name: weight.shape for name, weight in weights.items()}
    for setting, changed in _without_one_setting(config):
        try:
            with torch.device("meta"):
                if {name: w.shape for name, w in built(changed).state_dict().items()} != shapes:
                    continue
            variant = built(changed)
        except Exception:  # noqa: BLE001 - It cannot do without this one.
            continue
        variant.load_state_dict(weights)
        yield setting, variant


def outputs_of_blocks(model: Any, tokens: list[int]) -> dict[str, Any]:
    """In the order in which they are computed. Each is tokens by features."""
    outputs, hooks = {}, []
    for name, block in blocks_of(layers_of(model)).items():

        def note(_: object, __: object, result: Any, name: str = name) -> None:
            first = result[0] if isinstance(result, tuple) else result
            outputs[name] = first.reshape(len(tokens), -1).numpy()

        hooks.append(block.register_forward_hook(note))
    model(input_ids=torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return outputs
