"""The arguments of `vllm serve`, as far as a run must read or change them."""

import json
import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from smokehouse.credentials import is_secret, redact, userinfo_in
from smokehouse.document import read_document
from smokehouse.errors import BadInput
from smokehouse.portable.flags import Flags, flag_of, is_flag

TENSOR_PARALLEL = flag_of("-tp")
# A run has an address of its own, and reads only the files that it brings along.
OF_THE_ADDRESS = (
    *("--host", "--port", "--uds", "--root-path", "--served-model-name"),
    *("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--allowed-local-media-path"),
)
OF_THE_WEIGHTS = ("--load-format", "--model-loader-extra-config", "--download-dir")
REVISIONS = ("--revision", "--tokenizer-revision", "--code-revision")
OFFICIAL_IMAGE = re.compile(r"(?:\S+/)?vllm/vllm-openai:v(\d[\d.]*(?:\.post\d+)?)(?:@\S+)?")
_SERVER = re.compile(r"(\S*/)?(vllm serve|python\S* -m vllm\.entrypoints\.openai\.api_server)")
_MASK = re.compile(r"SECRET__(\w+?)__")
_VARIABLES = {"API_KEY": "VLLM_API_KEY"}
Change = Callable[[str, str], str]  # It takes a value's dotted name, and the value.


def _changed_text(name: str, text: str, change: Change) -> str:
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            changed = _changed_json(name, value, change)
            return text if changed == value else json.dumps(changed)
    key, equals, rest = text.partition("=")
    if equals and re.fullmatch(r"[\w.-]+", key) and not is_secret(name):
        return f"{key}={_changed_text(f'{name}.{key}', rest, change)}"
    return change(name, text)


def _changed_json(name: str, value: object, change: Change) -> object:
    if isinstance(value, dict):
        return {key: _changed_json(f"{name}.{key}", each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_changed_json(name, each, change) for each in value]
    if isinstance(value, str) or (type(value) is int and is_secret(name)):
        return _changed_text(name, str(value), change)
    return value


def _mask(name: str, value: str) -> str:
    if not value or _MASK.search(value):
        return value
    if any(map(is_secret, name.split("."))):
        variable = re.sub(r"[\W_]+", "_", name.rpartition(".")[2]).strip("_").upper()
        return f"SECRET__{_VARIABLES.get(variable, variable)}__"
    if userinfo := userinfo_in(value):
        return value.replace(userinfo, "SECRET__USER_AND_PASSWORD__")
    hidden = redact(value)
    return hidden.replace("***", "SECRET__SECRET__") if hidden != value else value


@dataclass(frozen=True)
class ServeArguments(Flags):
    def __str__(self) -> str:
        """For a shell, which takes each secret from a variable, and stops if that is not set."""
        words = []
        for word in self.words:
            pieces = _MASK.split(word)
            pieces[::2] = [shlex.quote(text) if text else "" for text in pieces[::2]]
            pieces[1::2] = [f'"${{{name}:?}}"' for name in pieces[1::2]]
            words.append("".join(pieces) or "''")
        return " ".join(words)

    def changed(self, change: Change) -> "ServeArguments":
        """With `change` applied to each value, also within JSON and after a NAME=."""
        words = []
        for first, *values in self._options():
            flag, equals, joined = first.partition("=")
            name = flag_of(flag)
            words.append(flag + equals + (joined and _changed_text(name, joined, change)))
            words += [_changed_text(name, value, change) for value in values]
        return ServeArguments(tuple(words))

    def masked(self) -> "ServeArguments":
        """A stand-in takes the place of each secret, so no run, log or result ever has one."""
        return self.changed(_mask)

    def without_secrets(self) -> "ServeArguments":
        """Of masked ones."""
        kept = (option for option in self._options() if not any(map(_MASK.search, option)))
        return ServeArguments(tuple(word for option in kept for word in option))

    def size(self, flag: str) -> int:
        written = self.get(flag)
        if written is not None and not (written.isdecimal() and int(written)):
            raise BadInput(f"{flag} is `{written}`.", "make it a whole number above 0.")
        return int(written or 1)

    @property
    def cards(self) -> int:
        """How many the server would use."""
        return math.prod(self.size(flag_of(each)) for each in ("-tp", "-pp", "-dp"))


def parse_variables(settings: Iterable[str]) -> dict[str, str]:
    """Of NAME=VALUE. A stand-in takes the place of each secret."""
    variables = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not (equals and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)) or "\0" in value:
            raise BadInput(
                "a variable is not NAME=VALUE.", "write it like VLLM_LOGGING_LEVEL=DEBUG."
            )
        variables[name] = _mask(name, value)
    return variables


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _MASK.search(value)}


def parse_serve_arguments(text: str) -> ServeArguments:
    """As a shell would, with lines that a backslash continues."""
    try:
        words = shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(f"--serve-args cannot be split: {error}.", "check its quotes.") from None
    arguments = ServeArguments(tuple(words))
    if (words and not is_flag(words[0])) or arguments.get("--model") is not None:
        fix = "give only the flags that follow the model, and name the model with --model."
        raise BadInput(f"--serve-args begins with `{words[0]}`, or names a model.", fix)
    return with_config_file(arguments).masked()


def after_the_server(words: list[str]) -> list[str] | None:
    """The arguments of a command, if it starts vLLM's server."""
    for start in (0, 2) if words[:2] == ["uv", "run"] else (0,):
        for end in (start + 2, start + 3):
            if _SERVER.fullmatch(" ".join(words[start:end])):
                return words[end:]
    return None


def from_a_command(
    words: list[str], path_of: Callable[[str], Path]
) -> tuple[str | None, ServeArguments]:
    """The model, and the other arguments."""
    model = words[0] if words and not is_flag(words[0]) else None
    arguments = ServeArguments(tuple(words[1:] if model else words))
    if config := arguments.get("--config"):
        arguments = arguments.setting("--config", path_of(config))
    arguments = with_config_file(arguments).masked()
    return model or arguments.get("--model"), arguments.without("--model")


def _settings_of(arguments: ServeArguments) -> dict[str, object]:
    if (written := arguments.get("--config")) is None:
        return {}
    path, fix = Path(written).expanduser(), "let --config name a .yaml file of `flag: value` lines."
    if not (path.is_file() and path.suffix in (".yaml", ".yml")):
        raise BadInput("there is no such file, or vLLM would refuse its suffix.", fix, written)
    read_document(path)  # which has the limits, and refuses a repeated key
    try:
        settings = yaml.safe_load(path.read_bytes())  # with YAML's types, as vLLM reads it
    except (yaml.YAMLError, ValueError):  # Its text may quote a secret.
        raise BadInput("it has a tag or a date that YAML refuses.", fix, path) from None
    if not isinstance(settings, dict):
        raise BadInput("it holds no settings.", fix, path)
    return settings


def switched_off(arguments: ServeArguments) -> dict[str, bool]:
    """Only vLLM can tell what a setting of `false` means: later releases look for a --no- flag."""
    return {key: value for key, value in _settings_of(arguments).items() if value is False}


def with_config_file(arguments: ServeArguments) -> ServeArguments:
    """As in vLLM, the settings of --config come first, so that the command's own flags win."""
    words = []
    for key, value in _settings_of(arguments).items():
        if value is True:
            words.append(f"--{key}")
        elif value is not False and value != []:
            values = value if isinstance(value, list) else [value]
            words += [f"--{key}", *(_as_word(each) for each in values)]
    own = arguments if switched_off(arguments) else arguments.without("--config")
    return ServeArguments((*words, *own.words))


def _as_word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
