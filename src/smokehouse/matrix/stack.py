"""Stacks and cells: the matrix once its defaults are applied and its lists multiplied out."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from smokehouse import actions
from smokehouse.engines.vllm.requests import read_requests
from smokehouse.engines.vllm.source import RUN_TIME_APT
from smokehouse.errors import BadInput, suggest
from smokehouse.hardware.targets import X86, Target, find_arch, find_target, host_of
from smokehouse.matrix import schema
from smokehouse.matrix.pins import Pin
from smokehouse.reference import parse_reference
from smokehouse.run.protocol import Request


@dataclass(frozen=True)
class Stack:
    name: str
    python: str
    base: str
    pins: tuple[Pin, ...]  # the four named pins, then `packages`
    targets: tuple[Target, ...]
    matrix_file: Path
    names_base: bool = False  # If not, `base` is the default.
    cuda: str | None = None
    as_of: date | Literal["auto", "none"] = "auto"
    promises: Mapping[str, tuple[Target, ...]] = field(default_factory=dict)
    drivers: Mapping[Target, str] = field(default_factory=dict)
    overrides: tuple[Pin, ...] = ()
    constraints: tuple[Pin, ...] = ()
    omit: Mapping[str, str] = field(default_factory=dict)
    apt: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    indexes: Mapping[str, schema.Index] = field(default_factory=dict)
    template: Path | None = None
    source: schema.SourceBuild = field(default_factory=schema.SourceBuild)
    features: tuple[str, ...] = ()
    models: Mapping[str, schema.Model] = field(default_factory=dict)
    waivers: tuple[schema.Waiver, ...] = ()
    failure_waivers: tuple[schema.FailureWaiver, ...] = ()
    required: Mapping[str, str] = field(default_factory=dict)  # a rung, by target's name
    target_names: tuple[str, ...] = ()  # as they were written, since a product names its card
    runners: Mapping[str, list[str]] = field(default_factory=dict)
    arch: str = X86
    shared_tag: str | None = None  # if its entry has an image for each processor
    patches: Mapping[str, list[str]] = field(default_factory=dict)  # files, by package
    compat: bool = False
    toolkit: bool = False
    bake: bool = False
    sign: schema.Sign | None = None  # This and the next are the whole matrix's.
    repository: str | None = None
    lines: Mapping[str, int] = field(default_factory=dict)  # by key or package; "" is the stack's

    @property
    def folder(self) -> Path:
        return self.matrix_file.parent / "images" / self.name

    @property
    def is_gpu(self) -> bool:
        return self.targets[0].is_gpu

    @property
    def own_apt(self) -> tuple[str, ...]:
        """What vLLM needs of Debian on this kind of device."""
        return () if self.is_gpu else RUN_TIME_APT

    @property
    def tag(self) -> str:
        """The one that it is released under, which is its entry's name."""
        return self.shared_tag or self.name

    def models_on(self, target: Target) -> list[str]:
        models = self.models.items()
        return [name for name, model in models if target.name in (model.targets or [target.name])]

    def where(self, key: str = "") -> str:
        line = self.lines.get(key) or self.lines.get("")
        return f"{self.matrix_file}:{line}" if line else ""

    def pin(self, package: str) -> Pin | None:
        """What decides the package's version: an override, or else its first pin."""
        return next((pin for pin in (*self.overrides, *self.pins) if pin.name == package), None)

    def index_of(self, package: str) -> str | None:
        return next((n for n, index in self.indexes.items() if package in index.packages), None)

    @property
    def hub_models(self) -> list[str]:
        return sorted({model.hub for model in self.models.values() if model.hub})

    def model_folder(self, name: str) -> Path:
        return self.matrix_file.parent / Path(self.models[name].path).expanduser()

    def requests_of(self, name: str) -> tuple[Request, ...]:
        if not (file := self.models[name].requests):
            return ()
        return read_requests(self.matrix_file.parent / Path(file).expanduser())

    def on(self, targets: tuple[Target, ...]) -> "Stack":
        return replace(self, targets=targets)

    def promised_on(self, target: Target) -> list[str]:
        return [backend for backend, targets in self.promises.items() if target in targets]


@dataclass(frozen=True)
class Matrix:
    file: Path
    registry: str | None
    stacks: tuple[Stack, ...]
    sign: schema.Sign | None = None
    vulnerabilities: schema.Vulnerabilities | None = None

    def released_with(self, stack: Stack) -> list[Stack]:
        """Those of its tag: itself, and any for the other processor."""
        return [each for each in self.stacks if each.tag == stack.tag]

    @property
    def chosen_registry(self) -> str | None:
        return os.environ.get("SMOKEHOUSE_REGISTRY") or self.registry or actions.own_repository()

    def repository(self) -> str:
        """Where images are pushed."""
        repository = self.chosen_registry
        fix = "write `registry: host/team/name` in the matrix, or set SMOKEHOUSE_REGISTRY."
        if not repository:
            raise BadInput("this needs a registry.", fix, self.file)
        try:
            parse_reference(f"{repository}:tag")
        except ValueError:
            raise BadInput(f"`{repository}` is not a repository.", fix) from None
        return repository


Selection = list[tuple[Stack, tuple[Target, ...]]]


def select(matrix: Matrix, words: Sequence[str]) -> Selection:
    """The cells of any named stack, target and processor. Every word must count for something."""
    stacks: dict[str, set[str]] = {}
    targets: list[str] = []
    arches = set(filter(None, map(find_arch, words)))
    target_names = list(dict.fromkeys(t.name for stack in matrix.stacks for t in stack.targets))
    for word in words:
        if matching := {s.name for s in matrix.stacks if _matches(word, s.name, s.tag)}:
            stacks[word] = matching
            arches.discard(str(find_arch(word)))
        elif _matches(str(find_target(word) or word), *target_names):
            targets.append(word)
        elif not find_arch(word):
            fix = suggest(word, [*(stack.name for stack in matrix.stacks), *target_names])
            raise BadInput(f"`{word}` matches no stack and no target.", fix, matrix.file)
    wanted = set().union(*stacks.values())
    named = [stack for stack in matrix.stacks if stack.name in wanted or not wanted]
    if not (named := [stack for stack in named if stack.arch in arches or not arches]):
        raise BadInput(f"no such stack is for {min(arches)}.", "leave that word out.", matrix.file)
    for word in targets:
        if not any(cells_named(word, stack) for stack in named):
            offered = (target.name for stack in named for target in stack.targets)
            message = f"{named[0].name} has no target `{word}`."
            raise BadInput(message, suggest(word, offered), named[0].where("targets"))
    selection = []
    for stack in named:
        chosen = {target for word in targets or ["*"] for target in cells_named(word, stack)}
        if chosen:
            selection.append((stack, tuple(each for each in stack.targets if each in chosen)))
    for word, matching in stacks.items():
        if matching.isdisjoint(stack.name for stack, _ in selection):
            stack = next(stack for stack in matrix.stacks if stack.name in matching)
            message = f"`{word}` has none of the targets {', '.join([*targets, *arches])}."
            fix = f"name one of {', '.join(map(str, stack.targets))}, or leave that stack out."
            raise BadInput(message, fix, stack.where("targets"))
    return selection


def cells_named(word: str, stack: Stack) -> list[Target]:
    """Of an entry's two images, a product names the one for its own host."""
    if stack.shared_tag and find_target(word) and host_of(word) not in (None, stack.arch):
        return []
    return [each for each in stack.targets if _matches(str(find_target(word) or word), each.name)]


def _matches(word: str, *names: str) -> bool:
    return any(fnmatchcase(name.lower(), word.lower()) for name in names)
