"""A folder that a server can start from: a model's description, with what it lacks of ours."""

from __future__ import annotations

import itertools
import json
import shutil
import string
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from smokehouse.portable.model_files import (
    CONFIG,
    SAFETENSORS,
    TOKENIZERS,
    checksum,
    description_in,
    header_of,
    weights_in,
)
from smokehouse.probes.forward.tiny_models import config_of

# A model without weights always chooses token 0, so that must be plain text.
_FIRST_TOKENS = ("7", "<s>", "</s>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
# Its context is long, so that it takes the user's arguments.
BUILT_IN: dict[str, Any] = config_of("llama") | {"max_position_embeddings": 131_072}
_QUANTIZED = "modules_in_block_to_quantize"
_SETTINGS = "tokenizer_config.json"


def _bytes_as_letters() -> list[str]:
    """Byte-level tokenizers write a byte that is not printable as a letter from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    return [chr(code) for code in (*printable, *range(0x100, 0x200 - len(printable)))]


def write_tokenizer(folder: Path, size: int) -> None:
    tokens = list(dict.fromkeys([*_FIRST_TOKENS, *_bytes_as_letters()]))
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[: max(0, size - len(tokens))]
    tokens += map("".join, pairs)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": tokens[n], "special": True, **plain} for n in (1, 2)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": list(map(" ".join, pairs)),
        },
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokens[1],
        "eos_token": tokens[2],
        "chat_template": CHAT_TEMPLATE,
    }
    for name, content in (("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)):
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


class ModelFolder(NamedTuple):
    folder: Path
    config: dict[str, Any]
    lacks_processor: bool  # that a model of pictures or sound needs
    remarks: list[str]


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _lend_template(folder: Path) -> bool:
    settings = read_json(folder / _SETTINGS)
    if settings.get("chat_template") or any(folder.glob("chat_template*")):
        return False
    text = json.dumps(settings | {"chat_template": CHAT_TEMPLATE})
    (folder / _SETTINGS).write_text(text, encoding="utf-8")
    return True


def headers_in(source: Path) -> dict[str, bytes]:
    """All that travels of a checkpoint. There is nothing if it is not in safetensors."""
    files = weights_in(source)
    headers = {name: header_of(path) for name, path in files.items() if name.endswith(SAFETENSORS)}
    if not (headers and all(headers.values())):
        return {}
    return {name: headers.get(name) or path.read_bytes() for name, path in files.items()}


def write_model_folder(source: Path | None, added: Mapping[str, bytes]) -> ModelFolder:
    """With no source, it is the built-in model. The `added` files replace its own."""
    files = description_in(source) if source else {}
    folder = Path(tempfile.mkdtemp(dir=Path.home()))
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    for name, content in added.items():
        (folder / name).write_bytes(content)
    config = read_json(folder / CONFIG) or BUILT_IN
    remarks = []
    quantization = config.get("quantization_config") or {}
    if quantization.get("quant_method") == "gptq" and not (added or quantization.get(_QUANTIZED)):
        # A server would learn it from the weights' files, and with none may quantize nothing.
        quantization[_QUANTIZED] = [".layers.", ".h."]
        remarks += ["Every linear layer of its blocks was taken to be quantized."]
    (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8")  # with no BOM

    has_tokenizer = any(Path(name).match(pattern) for name in files for pattern in TOKENIZERS)
    # Its own code may keep the vocabulary under any name, or need none.
    has_tokenizer |= "auto_map" in read_json(folder / _SETTINGS)
    has_tokenizer |= "AutoTokenizer" in config.get("auto_map", ())
    if not has_tokenizer:
        write_tokenizer(folder, config.get("text_config", config).get("vocab_size", 512))
        remarks += ["It has no tokenizer, so the built-in one and its chat template served."]
    elif _lend_template(folder):
        remarks += ["It has no chat template, so the built-in one served."]
    has_processor = has_tokenizer and any("processor_config" in name for name in files)
    needs_processor = "vision_config" in config or "audio_config" in config
    lacks_processor = needs_processor and not has_processor
    return ModelFolder(_settle(folder), config, lacks_processor, remarks if source else [])


def _settle(draft: Path) -> Path:
    """The same files get the same path, since that is a part of torch.compile's key."""
    folder = draft.with_name(f"model-{checksum(draft)[:16]}")
    try:
        draft.rename(folder)
    except OSError:  # An earlier run has left it.
        shutil.rmtree(draft)
    return folder
