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
from smokehouse.hardware.targets import X86, Target, find_target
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
    def can_be_built(self) -> bool:
        return self.arch == X86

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

    @property
    def buildable(self) -> list[Stack]:
        return [stack for stack in self.stacks if stack.can_be_built]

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
    """The cells of any named stack on any named target. Every word must count for something."""
    stacks: dict[str, set[str]] = {}
    targets: dict[str, set[str]] = {}
    stack_names = [stack.name for stack in matrix.stacks]
    target_names = list(dict.fromkeys(t.name for stack in matrix.stacks for t in stack.targets))
    for word in words:
        if matching := _matching(word, stack_names):
            stacks[word] = matching
        elif matching := _matching(str(find_target(word) or word), target_names):
            targets[word] = matching
        else:
            fix = suggest(word, [*stack_names, *target_names])
            raise BadInput(f"`{word}` matches no stack and no target.", fix, matrix.file)
    wanted_stacks = set().union(*stacks.values()) or set(stack_names)
    wanted_targets = set().union(*targets.values()) or set(target_names)
    named = [stack for stack in matrix.stacks if stack.name in wanted_stacks]
    chosen = [(s, tuple(t for t in s.targets if t.name in wanted_targets)) for s in named]
    offered = list(dict.fromkeys(t.name for stack in named for t in stack.targets))
    for word, matching in targets.items():
        if matching.isdisjoint(offered):
            message = f"{named[0].name} has no target `{word}`."
            raise BadInput(message, suggest(word, offered), named[0].where("targets"))
    selection = [(stack, cells) for stack, cells in chosen if cells]
    for word, matching in stacks.items():
        if matching.isdisjoint(stack.name for stack, _ in selection):
            stack = next(stack for stack in named if stack.name in matching)
            message = f"`{word}` has none of the targets {', '.join(targets)}."
            fix = f"name one of {', '.join(map(str, stack.targets))}, or leave that stack out."
            raise BadInput(message, fix, stack.where("targets"))
    return selection


def _matching(word: str, names: list[str]) -> set[str]:
    return {name for name in names if fnmatchcase(name.lower(), word.lower())}
