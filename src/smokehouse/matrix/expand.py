"""From one entry under `stacks` to the stacks that it stands for."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, Literal

from smokehouse.document import Node, fold_key
from smokehouse.engines.vllm.backends import BACKEND_VARIABLE, BACKENDS, find_backend
from smokehouse.errors import BadInput, suggest
from smokehouse.hardware.targets import ARM, X86, Target, find_target
from smokehouse.matrix.pins import (
    PIN_KEYS,
    Invalid,
    Pin,
    parse_package,
    parse_pin,
    parse_requirement,
)
from smokehouse.matrix.processors import arches_in, for_processor
from smokehouse.matrix.schema import Settings
from smokehouse.matrix.stack import Stack
from smokehouse.reference import parse_reference

MAX_STACKS = 1000
AXES = ("python", "cuda", *PIN_KEYS)
DEFAULT_BASE = "python:{python}-slim-trixie"
_ARM_HALF = "-arm64"
_ADDITIVE = ("packages", "constraints", "overrides", "apt", "exclude", "waive", "waive_failures")


def with_defaults(defaults: Settings, own: Settings) -> Settings:
    """Mappings merge key by key, the lists of packages add up, and anything else is replaced."""
    changes: dict[str, Any] = {}
    for key in own.model_fields_set:
        inherited, value = getattr(defaults, key), getattr(own, key)
        if isinstance(inherited, dict) and isinstance(value, dict):
            value = inherited | value
        changes[key] = inherited + value if key in _ADDITIVE else value
    return defaults.model_copy(update=changes)


def stacks_of(
    file: Path, root: Node, name: str, defaults: Settings, own: Settings
) -> Iterator[tuple["Entry", Stack]]:
    whole = with_defaults(defaults, own)
    arches = arches_in(whole) or [X86]
    for arch in arches:
        parts = (for_processor(each, arch, whole) for each in (defaults, own))
        entry = Entry(file, root, name, *parts, arch=arch, is_split=len(arches) > 1)
        stacks = list(entry.stacks())
        if not stacks:
            raise entry.refuse("exclude", "every combination is excluded.", "remove an exclusion.")
        yield from ((entry, stack) for stack in stacks)


class Entry:
    """For one processor."""

    def __init__(
        self,
        file: Path,
        root: Node,
        name: str,
        defaults: Settings,
        own: Settings,
        *,
        arch: str,
        is_split: bool,
    ) -> None:
        self.file, self.name, self.defaults, self.own = file, name, defaults, own
        self.settings, self.arch, self.is_split = with_defaults(defaults, own), arch, is_split
        self.node = root.nearest("stacks", name)
        self.lines = {"": self.node.line}
        for section in (root.child("defaults"), self.node):
            if section and isinstance(section.value, dict):
                self.lines |= {fold_key(key): item.line for key, item in section.value.items()}

    def refuse(self, key: str, message: str, fix: str) -> BadInput:
        return BadInput(message, fix, f"{self.file}:{self.lines.get(key, self.node.line)}")

    @contextmanager
    def reading(self, key: str) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            raise self.refuse(key, error.message, error.fix) from None
        except ValueError as error:
            raise self.refuse(key, f"{error}.", f"correct `{key}`.") from None

    def stacks(self) -> Iterator[Stack]:
        for key in ("python", "vllm", "targets"):
            if getattr(self.settings, key) in ([], ["none"]):
                raise self.refuse(
                    "", f"{self.name} has no `{key}`.", "add it here or in `defaults`."
                )
        axes = {key: values for key in AXES if (values := getattr(self.settings, key))}
        if math.prod(map(len, axes.values())) > MAX_STACKS:
            raise self.refuse("", f"more than {MAX_STACKS} combinations.", "shorten its lists.")
        for key, values in axes.items():
            if len(values) > 1 and f"{{{key}}}" not in self.name.lower():
                message = f"`{key}` is a list, so the stack's name must hold it."
                raise self.refuse(key, message, f"name the stack `{self.name}-{{{key}}}`.")
        excluded = self.exclusions(axes)
        for values in itertools.product(*axes.values()):
            choice = dict(zip(axes, values, strict=True))
            if not any(rule.items() <= choice.items() for rule in excluded):
                yield self.stack(choice)

    def exclusions(self, axes: dict[str, list[str]]) -> list[dict[str, str]]:
        for key, value in (pair for rule in self.own.exclude for pair in rule.items()):
            if key.lower() not in axes:
                raise self.refuse("exclude", f"this stack has no `{key}`.", suggest(key, axes))
            if value not in (listed := axes[key.lower()]):
                raise self.refuse("exclude", f"`{key}` is never {value}.", suggest(value, listed))
        return [{k.lower(): v for k, v in rule.items()} for rule in self.settings.exclude if rule]

    def fill(self, key: str, pattern: str, words: dict[str, str]) -> str:
        def word(found: re.Match[str]) -> str:
            if found[1].lower() not in words:
                raise self.refuse(key, f"this stack has no {found[0]}.", suggest(found[1], words))
            return re.sub(r"[^\w.-]", "-", words[found[1].lower()])

        return re.sub(r"\{(\w+)\}", word, pattern)

    def stack(self, choice: dict[str, str]) -> Stack:
        settings, folder = self.settings, self.file.parent
        named: dict[str, Pin] = {}
        for key in PIN_KEYS:
            if choice.get(key, "none").lower() != "none":
                with self.reading(key):
                    named[key] = parse_pin(key, choice[key], folder)
        with self.reading("packages"):
            extra = [parse_package(text, folder) for text in settings.packages]
        pins = (*named.values(), *extra)
        words = choice | {key: pin.version or choice[key] for key, pin in named.items()}
        name = self.fill("", self.name, words)
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,89}", name, re.ASCII):
            fix = "use up to 90 letters, digits, dots, dashes and underscores."
            raise self.refuse("", f"`{name}` cannot be a folder's name and an image's tag.", fix)
        with self.reading("base"):
            base = self.fill("base", settings.base or DEFAULT_BASE, words)
            parse_reference(base)
        targets = self.targets()
        self.among("runners", list(self.own.runners), targets)
        for model in self.own.models.values():
            self.among("models", model.targets, targets)
        for key, model in settings.models.items():
            if bool(model.path) == bool(model.hub):
                raise self.refuse("models", f"{key} needs `path` or `hub`.", "give one of the two.")
        overrides = self.overrides(pins)
        self.check_sources((*pins, *overrides))
        lines = {pin.name: self.lines["packages"] for pin in extra}
        lines |= {pin.name: self.lines[key] for key, pin in named.items()}
        return Stack(
            name=name + _ARM_HALF if self.is_split and self.arch == ARM else name,
            shared_tag=name if self.is_split else None,
            python=choice["python"],
            base=base,
            names_base=bool(settings.base),
            pins=pins,
            targets=targets,
            matrix_file=self.file,
            arch=self.arch,
            cuda=choice.get("cuda"),
            as_of=self.as_of(),
            promises=self.promises(targets),
            drivers=self.by_target("driver", targets),
            overrides=overrides,
            constraints=self.constraints(),
            omit=settings.omit,
            apt=tuple(dict.fromkeys(settings.apt)),
            env=settings.env,
            indexes=settings.indexes,
            template=folder / settings.template if settings.template else None,
            source=settings.source,
            patches=settings.patches,
            compat=self.for_gpus("compat", targets),
            toolkit=self.for_gpus("toolkit", targets),
            bake=self.for_gpus("bake", targets),
            features=tuple(dict.fromkeys(settings.features)),
            models=settings.models,
            waivers=tuple(settings.waive),
            failure_waivers=tuple(settings.waive_failures),
            required={t.name: rung for t, rung in self.by_target("require", targets).items()},
            target_names=tuple(settings.targets),
            runners=settings.runners,
            lines=lines | self.lines,
        )

    def as_of(self) -> date | Literal["auto", "none"]:
        written = self.settings.as_of
        if not written:
            return "auto"
        return "none" if written == "none" else date.fromisoformat(written)

    def targets(self) -> tuple[Target, ...]:
        targets = tuple(dict.fromkeys(filter(None, map(find_target, self.settings.targets))))
        if len({target.is_gpu for target in targets}) > 1:
            message = "a build of vLLM is for GPUs or for CPUs, and `targets` has both."
            raise self.refuse("targets", message, "make two stacks.")
        if not targets[0].is_gpu and (self.is_split or self.arch != X86):
            key = "targets" if self.is_split else "arch"
            raise self.refuse(
                key, "the CPU targets are x86-64's.", "give them a stack of their own."
            )
        return targets

    def for_gpus(self, key: str, targets: tuple[Target, ...]) -> bool:
        """In the defaults it passes over a CPU stack. In that stack itself it is a slip."""
        if getattr(self.own, key) and not targets[0].is_gpu:
            raise self.refuse(key, f"`{key}` is for stacks with GPU targets.", "remove it.")
        return bool(getattr(self.settings, key)) and targets[0].is_gpu

    def among(self, key: str, names: list[str], targets: tuple[Target, ...]) -> None:
        """What the defaults say of other targets is skipped; in the stack itself it is a slip."""
        for name in names:
            if Target(name) not in targets:
                message = f"`{key}` names {name}, which is not among this stack's targets."
                raise self.refuse(key, message, "add it to `targets`, or remove it here.")

    def promises(self, targets: tuple[Target, ...]) -> dict[str, tuple[Target, ...]]:
        self.among("backends", list(itertools.chain(*self.own.backends.values())), targets)
        promises = {}
        for backend, listed in self.settings.backends.items():
            if promised := tuple(target for target in targets if target.name in listed):
                promises[backend] = promised
        if forced := self.settings.env.get(BACKEND_VARIABLE):
            if not (known := find_backend(forced)):
                names = ", ".join(backend.spellings[0] for backend in BACKENDS.values())
                fix = f"name one of {names}, or set it at run time."
                raise self.refuse("env", f"no probe can test the backend {forced}.", fix)
            promises[known.name] = targets
        return promises

    def by_target(self, key: str, targets: tuple[Target, ...]) -> dict[Target, str]:
        """One value for all, or one for each. The default holds where the stack names none."""
        if isinstance(getattr(self.own, key), dict):
            self.among(key, list(getattr(self.own, key)), targets)
        values: dict[Target, str] = {}
        for written in (getattr(self.defaults, key), getattr(self.own, key)):
            if isinstance(written, str):
                values |= dict.fromkeys(targets, written)
            else:
                values |= {t: written[t.name] for t in targets if t.name in written}
        return values

    def constraints(self) -> tuple[Pin, ...]:
        with self.reading("constraints"):
            written = self.settings.constraints
            pins = tuple(parse_requirement(text, self.file.parent) for text in written)
            for pin in pins:
                if pin.extras or not pin.specifier:
                    fix = "write it like `numpy<2`. A wheel or an extra belongs in `packages`."
                    raise Invalid(f"`{pin}` is no bound on a version.", fix)
        return pins

    def overrides(self, pins: tuple[Pin, ...]) -> tuple[Pin, ...]:
        forced: dict[str, Pin] = {}
        with self.reading("overrides"):
            for text in self.settings.overrides:
                override = parse_requirement(PIN_KEYS.get(text.lower(), text), self.file.parent)
                pin = next((pin for pin in pins if pin.name == override.name), None)
                if pin and not (override.specifier or override.file):
                    override = pin  # A bare name forces the stack's own pin.
                if pin and pin.version and pin.version != override.version:
                    message = f"`{override}` contradicts this stack's own pin, {pin}."
                    raise Invalid(message, f"write `{pin.name}` alone to force that pin.")
                forced[override.name] = override
        return tuple(forced.values())

    def check_sources(self, pins: tuple[Pin, ...]) -> None:
        tied = [name for index in self.settings.indexes.values() for name in index.packages]
        for name in tied:
            if tied.count(name) > 1:
                raise self.refuse("indexes", f"{name} is tied to two indexes.", "keep one.")
        for name in (*tied, *(pin.name for pin in pins)):
            if name in self.settings.omit:
                raise self.refuse("omit", f"{name} is both asked for and omitted.", "keep one.")
