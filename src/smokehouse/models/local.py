"""The files that describe a model on this machine."""

import json
from pathlib import Path
from typing import Any

from smokehouse.errors import BadInput
from smokehouse.portable.model_files import CONFIG, description_in

MAX_CONFIG_BYTES = 32 * 2**20  # A quantized model may list each of its layers.
MAX_BYTES = 256 * 2**20
_SIZES = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "max_position_embeddings"),
)
_GET_IT_AGAIN = "take the file from the model's repository again, as it is."

Files = dict[str, Path]  # by their names in the model's folder


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        fix = f"name the model's {CONFIG}, or its folder."
        raise BadInput(f"a configuration may have {MAX_CONFIG_BYTES >> 20} MiB.", fix, path)
    try:
        config = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise BadInput(f"not JSON: {error.msg}.", _GET_IT_AGAIN, f"{path}:{error.lineno}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"not JSON: {error}.", _GET_IT_AGAIN, path) from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        message = "it has no `model_type`, so it is no model's configuration."
        raise BadInput(message, _GET_IT_AGAIN, path)
    for key in _SIZES:
        value = config.get(key)
        if isinstance(value, (str, float, bool)) or (isinstance(value, int) and value < 1):
            raise BadInput(f"`{key}` is {value!r}.", "make it a whole number above 0.", path)
    return config


def files_of_model(path: Path) -> Files:
    """Of a folder, or of a configuration. One by another name than config.json stands alone."""
    if path.is_file() and path.name != CONFIG:
        read_config(path)
        return {CONFIG: path}
    folder = path.parent if path.is_file() else path
    if not (folder / CONFIG).is_file():
        fix = "name a model in Hugging Face's layout. GGUF files cannot be run without weights."
        raise BadInput(f"there is no {CONFIG} in {folder}.", fix)
    read_config(folder / CONFIG)
    files = description_in(folder)
    if sum(file.stat().st_size for file in files.values()) > MAX_BYTES:
        message = f"its configuration and tokenizer have more than {MAX_BYTES >> 20} MiB."
        raise BadInput(message, "move what is not the model's out of the folder.", folder)
    return files
