"""Commands of a shell that install packages or start a server. None of them is run."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile

from smokehouse.adhoc.pasted.lines import LONGEST_LINE, read_arguments, read_included
from smokehouse.adhoc.pasted.mention import Install, Mention, Server, exactly
from smokehouse.adhoc.pasted.source import Source
from smokehouse.engines.vllm.serve_arguments import (
    OFFICIAL_IMAGE,
    after_the_server,
    from_a_command,
    parse_variables,
)
from smokehouse.errors import BadInput
from smokehouse.matrix.pins import Pin

_PROMPT = re.compile(r"(?:\([\w.-]{1,40}\) )?(?:\S{0,80}[$#%]|PS \S{1,200}>|RUN) |[!%$](?=\w)")
_TOKEN = re.compile(r"""(?:"(?:\\.|[^"\\])*+"|'[^']*+'|\\.|[^\s;&|"'\\])++|&&|\|\||[;&|]""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^{}]*))?\})")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PIP = re.compile(
    r"(?:(?:\S*/)?(?:python\S* -m|uv) )*(?:\S*/)?pip[\d.]* (?:-\S+ )*?(install|uninstall)\b"
)
_FROM_A_LOCK = re.compile(
    r"(?:\S*/)?(uv sync|poetry install|pdm (?:sync|install)|pipenv (?:sync|install))\b"
)
_CONDA = re.compile(r"(?:\S*/)?(?:conda|mamba|micromamba) (?:install|create|env)\b")
_BEFORE_A_COMMAND = ("sudo", "exec", "env", "time", "nohup", "then", "else", "do", "(", "{")
_OF_INDEXES = re.compile(r"(PIP|UV)_((EXTRA_)?INDEX_URL|(DEFAULT_)?INDEX|FIND_LINKS)")
# Every other option of `docker run` has a value.
_SWITCHES_OF_DOCKER = re.compile(
    r"-[dit]+|-P|--(detach|init|interactive|no-healthcheck|privileged|publish-all|read-only|rm|tty)"
)
_SEE_WHAT_IS_THERE = "check what was installed, with --env or --image."


def expanded(text: str, variables: Mapping[str, str]) -> str:
    """A variable that is not known stays as it is written."""

    def value(found: re.Match[str]) -> str:
        name, default = found[1] or found[2], found[3]
        if default is None:
            return variables.get(name, found[0])
        return variables.get(name) or default

    return _VARIABLE.sub(value, text)[:LONGEST_LINE]


def _commands_in(text: str) -> Iterator[tuple[str, list[str]]]:
    """The words of each, still in their quotes, after the operator that comes before it."""
    operator, words = "", list[str]()
    for token in takewhile(lambda each: each[0] != "#", _TOKEN.findall(text)):
        if token[0] in ";&|":
            yield operator, words
            operator, words = token, []
        else:
            words.append(token)
    yield operator, words


@dataclass
class Script:
    source: Source
    is_all_code: bool = False  # as in a Dockerfile. Otherwise there may be talk between commands.
    variables: dict[str, str] = field(default_factory=dict)
    exported: dict[str, str] = field(default_factory=dict)
    packages: dict[str, list[Mention]] = field(default_factory=dict)  # by the last command for each
    constraints: list[Mention] = field(default_factory=list)
    installs: list[Install] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)
    server: Server | None = None
    remarks: list[str] = field(default_factory=list)
    folder: str = "."  # after `cd`
    _conditions: int = 0  # that are open

    @property
    def mentions(self) -> list[Mention]:
        return [mention for own in self.packages.values() for mention in own]

    @property
    def is_a_sequence(self) -> bool:
        return len(self.installs) > 1 or not all(each.has_dependencies for each in self.installs)

    def read(self, text: str, number: int) -> bool:
        """Whether the line installs anything, or starts a server."""
        if len(text) > LONGEST_LINE:
            return False
        if not self.is_all_code and (prompt := _PROMPT.match(text)):
            text = text[prompt.end() :]
        said = [self._command(operator, words, number) for operator, words in _commands_in(text)]
        return any(said)

    def _words(self, tokens: list[str]) -> Iterator[str]:
        for token in tokens:
            (word,) = shlex.split(token) or [""]
            text = word if token[0] == "'" else expanded(word, self.variables | self.exported)
            yield from text.split() if _VARIABLE.fullmatch(token) else [text]

    def _command(self, operator: str, tokens: list[str], number: int) -> bool:
        words, own = list(self._words(tokens)), dict[str, str]()
        opens_a_branch = words[:1] in (["then"], ["do"]) or (words[:1], words[2:3]) == (
            ["case"],
            ["in"],
        )
        self._conditions += opens_a_branch - (words in (["fi"], ["done"], ["esac"]))
        is_exported = words[:1] == ["export"]
        while words and (words[0] in (*_BEFORE_A_COMMAND, "export") or _ASSIGNMENT.match(words[0])):
            name, equals, value = words.pop(0).partition("=")
            own |= {name: value} if equals else {}
        if not words:
            (self.exported if is_exported else self.variables).update(own)
            return False
        line, variables = " ".join(words), self.exported | own
        if words[0] == "cd" and words[1:]:
            self.folder = words[1] if words[1].startswith("/") else f"{self.folder}/{words[1]}"
        elif pip := _PIP.match(line):
            if self._conditions > 0 and self.is_all_code:
                message = "a package is installed under a condition, which cannot be followed."
                raise self.source.refuse(number, message, _SEE_WHAT_IS_THERE)
            if operator == "||" and self.installs:
                self.remarks.append(f"the install after `||` on line {number}")
            else:
                self._pip(pip[1], words[words.index(pip[1]) + 1 :], variables, number)
            return True
        elif self.is_all_code and (found := _FROM_A_LOCK.match(line)):
            message = f"`{found[1]}` installs what the project's lock has."
            raise self.source.refuse(
                number, message, f"give --from that lock, or {_SEE_WHAT_IS_THERE}"
            )
        elif self.is_all_code and _CONDA.match(line):
            why = f"installs packages on line {number}, whose bytes are unknown"
            self.packages["conda"] = [Mention(number, Pin("conda"), why, fix=_SEE_WHAT_IS_THERE)]
        elif words[0] in ("docker", "podman") and words[1:2] == ["run"]:
            return self._docker_run(words[2:], number)
        elif (arguments := after_the_server(words)) is not None:
            self.serve(arguments, variables, number)
            return True
        return False

    def _pip(self, action: str, words: list[str], variables: dict[str, str], number: int) -> None:
        line = read_arguments(words, number, "", self.source)
        if action == "uninstall":
            names = tuple(each.name for each in line.mentions)
            self.packages = {name: own for name, own in self.packages.items() if name not in names}
            self.installs.append(Install(removes=names))
            return
        constraints = list(line.constraints)
        for file in (variables.get("PIP_CONSTRAINT") or variables.get("UV_CONSTRAINT", "")).split():
            constraints += read_included(file, number, self.source).mentions
        self.constraints += constraints
        self.indexes += line.indexes
        self.indexes += [value for name, value in variables.items() if _OF_INDEXES.fullmatch(name)]
        upgrades = any(
            re.fullmatch(r"-q*Uq*r?|--(upgrade|(force-)?reinstall)", each) for each in words
        )
        named: dict[str, list[Mention]] = {}
        for mention in line.mentions:
            is_there = mention.name in self.packages and mention.pin == Pin(mention.name)
            if upgrades or mention.unread or not is_there:
                named.setdefault(mention.name, []).append(mention)
        self.packages |= named
        pins = tuple(each.pin for each in line.mentions if not each.unread)
        bounds = tuple(each.pin for each in constraints)
        if pins:
            self.installs.append(Install(pins, bounds, "--no-deps" not in words, upgrades))

    def _docker_run(self, words: list[str], number: int) -> bool:
        variables, rest = {}, iter(words)
        for word in rest:
            if not word.startswith("-"):
                break
            option, equals, value = word.partition("=")
            if not (equals or _SWITCHES_OF_DOCKER.fullmatch(word)):
                value = next(rest, "")
            if option in ("-e", "--env") and "=" in value:
                variables[value.partition("=")[0]] = value.partition("=")[2]
            elif option in ("-e", "--env", "--env-file"):
                self.remarks.append(f"`{option} {value}` on line {number}")
        else:
            return False
        official, arguments = OFFICIAL_IMAGE.fullmatch(word), list(rest)
        if (own := after_the_server(arguments)) is None and "vllm" not in word:
            return False
        if official:
            self.packages.setdefault("vllm", [exactly(number, "vllm", official[1])])
        self.remarks.append(f"the image {word}, which --image would read")
        self.serve(arguments if own is None else own, variables, number)
        return True

    def serve(self, words: list[str], variables: Mapping[str, str], number: int) -> None:
        if unset := [name for name, value in variables.items() if "$" in value]:
            self.remarks.append(f"{', '.join(unset)} on line {number}, whose value is not known")
        known = (f"{name}={value}" for name, value in variables.items() if name not in unset)
        words = list(takewhile(lambda word: not re.match(r"\d?>", word), words))
        try:
            model, arguments = from_a_command(words, self.source.path_of)
            server = Server(model, arguments, parse_variables(known))
        except BadInput as error:
            raise self.source.refuse(number, error.message, error.fix) from None
        if self.server and replace(self.server, variables={}) != replace(server, variables={}):
            raise self.source.refuse(number, "a second server is started here.", "keep one.")
        self.server = server
