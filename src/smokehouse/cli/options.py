"""Arguments that several subcommands share."""

import argparse
import math
import re
import sys
from pathlib import Path
from typing import Any

from smokehouse.adhoc.pasted import MAX_BYTES
from smokehouse.adhoc.pasted.source import decoded, text_in
from smokehouse.errors import BadInput
from smokehouse.reference import parse_reference


def seconds(text: str) -> float:
    if not (0 < float(text) < math.inf):
        raise ValueError(text)
    return min(float(text), 86_400)


def image_name(text: str) -> str:
    try:
        parse_reference(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def cards(text: str) -> list[str]:
    if not re.fullmatch(r"(\d+|(GPU|MIG)-[\w/-]+)(,(\d+|(GPU|MIG)-[\w/-]+))*", text):
        raise argparse.ArgumentTypeError("give indexes or UUIDs as `nvidia-smi -L` lists them")
    return text.split(",")


def add_fleet(parser: argparse.ArgumentParser) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--target", metavar="T", help="such as t4 or sm90; repeat it", **repeated)
    parser.add_argument("--driver", metavar="V", help="the oldest NVIDIA driver, such as 550")
    parser.add_argument("--backend", metavar="B", help="one that must work; repeat it", **repeated)
    parser.add_argument("--python", help="default: one that the wheels support, 3.12 first")
    text = "x86_64 or aarch64; default: that of the targets' hosts"
    parser.add_argument("--arch", metavar="A", help=text)


def add_model(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--model", metavar="M", help="a folder, a config.json or a name on the hub")
    group.add_argument("--serve-args", metavar='"..."', help="the flags of `vllm serve`")
    group.add_argument("--gpus", type=int, metavar="N", help="default: what the arguments take")


def read_source(source: str) -> str:
    """The text of --from."""
    if source == "-":
        return decoded(sys.stdin.buffer.read(MAX_BYTES + 1), source)
    if not Path(source).exists() or Path(source).is_dir():
        raise BadInput(f"there is no file {source}.", "correct the path, or give - to paste.")
    return text_in(Path(source))
