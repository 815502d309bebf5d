"""A byte-level BPE tokenizer with a chat template, in the files that real models keep theirs in."""

from __future__ import annotations

import itertools
import json
import string
from pathlib import Path

# A virtual card's every token is 0. As a digit, that keeps to a schema that asks for an integer.
_FIRST_TOKENS = ("7", "<s>", "</s>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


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
