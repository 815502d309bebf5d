"""The matrix's kinds of value: how each is checked, and how editors are told of it."""

import re
from collections.abc import Callable
from datetime import date
from typing import Annotated, Any

from packaging.utils import InvalidName, canonicalize_name
from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from smokehouse.credentials import redact
from smokehouse.engines.vllm.backends import BACKENDS, find_backend
from smokehouse.errors import suggest
from smokehouse.hardware.targets import ARM, SPELLINGS, X86, find_arch, find_target, nearest_target
from smokehouse.matrix.pins import Invalid, public_address

RULE_NAMES = (
    "requirement",
    "symbol",
    "library",
    "glibc",
    "kernel-arch",
    "driver",
    "ptx-driver",
    "op",
    "python-api",
    "flag",
    "variable",
    "companion",
    "file-clash",
    "toolchain",
    "device",
    "backend",
    "isa",
    "layout",
    "base",
)
RUNG_NAMES = ("audit", "import", "compile", "launch", "forward")
SEVERITIES = ("negligible", "low", "medium", "high", "critical")
FEATURES = ("soft-capping",)
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.I)
_SECRET_OPTION = re.compile(r"--(api[-_]key|hf[-_]token)\b", re.I)
_SWITCH = re.compile(r"\d{0,6}|true|false", re.I)


def _shaped(pattern: str, what: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise Invalid(f"`{text}` is not {what}.", f"write it like `{example}`.")
        return text

    return AfterValidator(check)


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise Invalid("the value has a line break or a hidden character.", "type it on one line.")
    return text


def target_named(text: str) -> str:
    if target := find_target(text):
        return target.name
    raise Invalid(f"unknown target `{text}`.", nearest_target(text))


def _known_target(text: str) -> str:
    target_named(text)
    return text


def arch_named(text: str) -> str:
    if arch := find_arch(text):
        return arch
    raise Invalid(f"unknown processor `{text}`.", f"write {X86} or {ARM}.")


def backend_named(text: str) -> str:
    if backend := find_backend(text):
        return backend.name
    raise Invalid(f"unknown backend `{text}`.", suggest(text, BACKENDS))


def _package(text: str) -> str:
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName:
        raise Invalid(f"`{text}` is not a package's name.", "give the name alone.") from None


def _day(text: object) -> date:
    try:
        return date.fromisoformat(str(text))
    except ValueError:
        raise Invalid(f"`{text}` is not a date.", "write year-month-day.") from None


def _as_of(text: str) -> str:
    return "none" if text.lower() == "none" else _day(text).isoformat()


def _one_of(kind: str, words: tuple[str, ...]) -> AfterValidator:
    def check(text: str) -> str:
        if text.lower() not in words:
            raise Invalid(f"unknown {kind} `{text}`.", suggest(text, words))
        return text.lower()

    return AfterValidator(check)


def _feature(text: str) -> str:
    for feature in FEATURES:
        if re.sub(r"[\s_-]", "", text.lower()) == feature.replace("-", ""):
            return feature
    raise Invalid(f"unknown feature `{text}`.", suggest(text, FEATURES))


def _count(text: object) -> int:
    if not re.fullmatch(r"[1-9]\d?", str(text), re.ASCII):
        raise Invalid(f"`{text}` is not a count.", "write a whole number from 1 to 99.")
    return int(str(text))


def _switch(text: object) -> bool:
    word = str(text).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise Invalid(f"`{text}` is not a switch.", "write `true` or `false`.")
    return word in ("true", "yes", "on")


def no_credentials(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if (_SECRET_NAME.search(name) and not _SWITCH.fullmatch(value)) or (
            "://" in value and redact(value) != value
        ):
            message = f"{name} looks like a credential, and `env` is written into the image."
            raise Invalid(message, f"give it when the container starts: docker run -e {name}.")
    return variables


def no_secret_option(argument: str) -> str:
    if _SECRET_OPTION.match(argument):
        message = f"{argument.partition('=')[0]} would put a credential into results and Jobs."
        raise Invalid(message, "leave it out: the check's server has no network.")
    return argument


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def distinct_keys(canonical: Callable[[str], str]) -> BeforeValidator:
    """Refuse two spellings of one key, since the later would silently win."""

    def check(value: Any) -> Any:
        seen: dict[str, str] = {}
        for key in value if isinstance(value, dict) else ():
            if (first := seen.setdefault(canonical(key), key)) != key:
                raise Invalid(f"`{key}` repeats `{first}`.", "keep one of the two.")
        return value

    return BeforeValidator(check)


# An editor reads 3.10 or 550 as a number; we read the text.
_SCALAR = {"type": ["string", "number"]}
_ANY_TARGET = {"anyOf": [{"enum": list(SPELLINGS)}, _SCALAR]}
ONE_OR_MORE = BeforeValidator(_listed)

Text = Annotated[str, AfterValidator(_one_line)]
PinText = Annotated[Text, WithJsonSchema(_SCALAR)]
Python = Annotated[PinText, _shaped(r"3\.(9|[1-9]\d)", "a Python from 3.9 on", "3.11")]
Cuda = Annotated[PinText, _shaped(r"\d\d\.\d\d?", "a CUDA version", "12.8")]
Driver = Annotated[PinText, _shaped(r"\d{3}(\.\d+){0,2}", "a driver version", "570.86.10")]
Day = Annotated[date, BeforeValidator(_day)]
RuleName = Annotated[Text, _one_of("rule", RULE_NAMES)]
Feature = Annotated[Text, AfterValidator(_feature), WithJsonSchema({"enum": list(FEATURES)})]
Severity = Annotated[
    Text, _one_of("severity", SEVERITIES), WithJsonSchema({"enum": list(SEVERITIES)})
]
RungName = Annotated[Text, _one_of("rung", RUNG_NAMES), WithJsonSchema({"enum": list(RUNG_NAMES)})]
HubName = Annotated[
    Text, _shaped(r"([\w.-]+/)?[\w.-]+(@[\w./-]+)?", "a name on the hub", "org/model")
]
RunnerLabel = Annotated[Text, _shaped(r"[\w.:/=@+ -]{1,256}", "a runner's label", "gpu-t4")]
DigestStart = Annotated[
    PinText,
    AfterValidator(lambda text: text.lower().removeprefix("sha256:")),
    _shaped(r"[0-9a-f]{12,64}", "a digest, or 12 digits of one", "3f9a1c0b7d2e"),
]
Argument = Annotated[PinText, AfterValidator(no_secret_option)]
Switch = Annotated[bool, BeforeValidator(_switch)]
Count = Annotated[int, BeforeValidator(_count)]
ModelName = Annotated[Text, _shaped(r"[A-Za-z0-9][\w.-]{0,59}", "a name for a model", "llama-awq")]
AsOf = Annotated[Text, AfterValidator(_as_of)]
TargetName = Annotated[Text, AfterValidator(_known_target), WithJsonSchema(_ANY_TARGET)]
BackendName = Annotated[Text, AfterValidator(backend_named)]
PackageName = Annotated[Text, AfterValidator(_package)]
Address = Annotated[Text, AfterValidator(public_address)]
IndexName = Annotated[Text, _shaped(r"[A-Za-z0-9][\w-]*", "a name for an index", "pytorch-cpu")]
AptPackage = Annotated[
    Text,
    BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text),
    _shaped(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](=[a-z0-9.+:~-]+)?", "a Debian package", "libnuma1"),
]
Arch = Annotated[Text, AfterValidator(arch_named)]
VariableName = Annotated[Text, _shaped(r"[A-Za-z_]\w*", "a variable's name", "HF_HOME")]
VariableValue = Annotated[
    Text,
    BeforeValidator(lambda text: text or ""),
    WithJsonSchema({"type": ["string", "number", "boolean", "null"]}),
]
Reason = Annotated[str, _shaped(r"(?s).*\S.*", "a reason", "only used for audio")]
Registry = Annotated[
    Text,
    _shaped(r"[\w.-]+(:\d+)?(/[a-z0-9._-]+)+", "a repository", "registry.example.com/team/vllm"),
]
