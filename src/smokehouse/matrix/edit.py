"""Change single values of one stack in the matrix's own text, so that all else stays as it is."""

import json
from collections.abc import Mapping

import yaml

from smokehouse.document import fold_key
from smokehouse.errors import BadInput
from smokehouse.matrix.stack import Stack


def _child(mapping: yaml.Node | None, key: str) -> yaml.Node | None:
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else ()
    return next((value for name, value in pairs if fold_key(name.value) == fold_key(key)), None)


def _scalar(text: str) -> str:
    """In quotes where YAML would take it for a number, as with 12.10."""
    is_plain = text.replace(".", "").replace("-", "").replace("+", "").isalnum()
    return text if is_plain and not isinstance(yaml.safe_load(text), float) else json.dumps(text)


def _with_setting(text: str, stack: Stack, key: str, value: str) -> str:
    entry = _child(_child(yaml.compose(text, yaml.SafeLoader), "stacks"), stack.tag)
    own = _child(entry, key)
    # What an alias leads to is another stack's too.
    is_its_own = isinstance(entry, yaml.MappingNode) and text[entry.start_mark.index] != "&"
    if not (entry and is_its_own) or (own and not isinstance(own, yaml.ScalarNode)):
        message = f"{stack.name} shares its entry with other stacks, so nothing was written."
        raise BadInput(message, f"write `{key}: {value}` by hand, and lock.", stack.where(key))
    start, setting = entry.start_mark, f"{key}: {_scalar(value)}"
    if own and start.index < own.start_mark.index and text[own.start_mark.index] != "&":
        return text[: own.start_mark.index] + _scalar(value) + text[own.end_mark.index :]
    if own:
        message = f"the `{key}` of {stack.name} is an anchor or an alias, so nothing was written."
        raise BadInput(message, f"write `{key}: {value}` by hand, and lock.", stack.where(key))
    if entry.flow_style:  # type: ignore[attr-defined]
        comma = ", " if entry.value else ""
        return f"{text[: start.index + 1]}{setting}{comma}{text[start.index + 1 :]}"
    newline = "\r\n" if "\r\n" in text else "\n"
    return f"{text[: start.index]}{setting}{newline}{' ' * start.column}{text[start.index :]}"


def with_settings(stack: Stack, settings: Mapping[str, str]) -> bytes:
    """The whole file. A value that came from `defaults` is added to the stack."""
    data = stack.matrix_file.read_bytes()
    encoding = json.detect_encoding(data)
    text = data.decode(encoding)
    for key, value in settings.items():
        text = _with_setting(text, stack, key, value)
    return text.encode(encoding)
