"""What `check` and `suggest` are asked, and of what: pins, an environment or an image."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from smokehouse.adhoc.pasted.environment import read_pasted
from smokehouse.adhoc.pasted.mention import Install, Mention, Pasted, Server, joined
from smokehouse.adhoc.pasted.source import Source
from smokehouse.audit.installation import Installation
from smokehouse.engines.vllm.serve_arguments import ServeArguments, parse_variables
from smokehouse.errors import BadInput, first_few, suggest
from smokehouse.hardware.targets import (
    ARM,
    X86,
    Target,
    arches_of,
    find_product,
)
from smokehouse.matrix.fields import arch_named, backend_named, target_named
from smokehouse.matrix.pins import PYTHONS, Pin, parse_requirement
from smokehouse.matrix.schema import Model
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.wheel import Wheel

_DTYPES = {"float16": "half fp16", "bfloat16": "bf16", "float32": "float fp32", "auto": ""}
_SHAPES = {
    "python": (r"(3\.(?:[89]|\d\d))(?:\.\d+)?", "3.12"),
    "driver": (r"(\d{3}(?:\.\d+){0,2})", "550.54.14"),
    "glibc": (r"(2\.\d\d)", "2.35"),
}


@dataclass(frozen=True)
class Request:
    pins: tuple[Pin, ...]
    targets: tuple[Target, ...]
    python: str | None = None
    driver: str | None = None
    glibc: str | None = None
    nvcc: str | None = None  # its CUDA release, where a report gives it
    backends: tuple[str, ...] = ()
    dtype: str | None = None
    as_of: date | Literal["auto", "none"] = "auto"
    unreadable: tuple[Mention, ...] = ()  # named in the report, but not to be had from an index
    passed_over: tuple[Mention, ...] = ()
    indexes: tuple[str, ...] = ()  # those that the report names
    target_names: tuple[str, ...] = ()  # as they were written, since a product names its card
    arch: str = X86
    pythons: tuple[str, ...] = PYTHONS  # to choose from, where none is named
    listed: frozenset[str] = frozenset()  # the packages that a listing names, and no argument
    is_whole: bool = False  # The pins are all that is installed.
    hashes: Mapping[str, frozenset[str]] = field(default_factory=dict)  # a lock's, by package
    of_conda: tuple[Mention, ...] = ()
    compat: bool = False
    will_run: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)  # of the server
    model: str | None = None  # that a pasted command serves
    arguments: ServeArguments = field(default_factory=ServeArguments)
    constraints: tuple[Pin, ...] = ()
    overrides: tuple[Pin, ...] = ()
    excluded: tuple[str, ...] = ()
    installs: tuple[Install, ...] = ()  # Where there are any, `pins` is the last word on each.
    remarks: tuple[str, ...] = ()  # on what else was passed over
    other_files: tuple[Path, ...] = ()  # that the report led to

    def with_pins(self, pins: Sequence[Pin], python: str) -> Request:
        """As if they were more arguments, in the place of those for the same packages."""
        changed = {pin.name for pin in pins}
        return replace(
            self,
            python=python,
            pins=(*(pin for pin in self.pins if pin.name not in changed), *pins),
            hashes={name: own for name, own in self.hashes.items() if name not in changed},
            is_whole=False,
            constraints=tuple(pin for pin in self.constraints if pin.name not in changed),
            overrides=tuple(pin for pin in self.overrides if pin.name not in changed),
            installs=_with_pins(self.installs, pins),
        )


def _with_pins(installs: Sequence[Install], pins: Sequence[Pin]) -> tuple[Install, ...]:
    """Each takes the place of those for its package. Any other is installed last."""
    by_name, changed = {pin.name: pin for pin in pins}, []
    for install in installs:
        own = tuple(by_name.get(pin.name, pin) for pin in install.pins)
        bounds = tuple(pin for pin in install.constraints if pin.name not in by_name)
        changed.append(replace(install, pins=own, constraints=bounds))
    others = tuple(pin for pin in pins if not any(pin in install.pins for install in changed))
    return (*changed, Install(others)) if changed and others else tuple(changed)


def shaped(key: str, value: object) -> str | None:
    if value is None:
        return None
    pattern, example = _SHAPES[key]
    if not (found := re.fullmatch(pattern, str(value).strip())):
        fix = f'give it as text, like "{example}".'
        raise BadInput(f"`{value}` is not a usable {key} version.", fix)
    return found[1]


def _words(values: str | Iterable[str]) -> list[str]:
    listed = [values] if isinstance(values, str) else values
    return [word.strip() for value in listed for word in str(value).split(",") if word.strip()]


def _dtype(value: str | None) -> str | None:
    word = (value or "auto").lower().removeprefix("torch.")
    for name, aliases in _DTYPES.items():
        if word in (name, *aliases.split()):
            return None if name == "auto" else name
    raise BadInput(f"unknown dtype `{value}`.", suggest(word, _DTYPES))


def _as_of(value: object) -> date | Literal["auto", "none"]:
    if (word := str(value).lower()) in ("release", "today", "none"):
        return "auto" if word == "release" else "none"
    try:
        return date.fromisoformat(word)
    except ValueError:
        fix = "write year-month-day, `today` or `release`."
        raise BadInput(f"`{value}` is not a date.", fix) from None


def _pin(text: str) -> Pin:
    pin = parse_requirement(text, Path())
    if pin.path and not pin.path.is_file():
        raise BadInput(f"there is no wheel {pin.path}.", "correct the path.")
    return pin


def _targets_of(pasted: Pasted) -> tuple[Target, ...]:
    targets = []
    for gpu in pasted.gpus:
        if not (target := find_product(gpu)):
            fix = "name its architecture, as in --target sm86."
            raise BadInput(f"the GPU `{gpu}` is not known.", fix)
        targets.append(target)
    return tuple(dict.fromkeys(targets))


def _arch(written: str | None, pasted: Pasted, names: Sequence[str]) -> str:
    if written:
        return arch_named(written)
    arches = arches_of(names)
    if len(arches) > 1:
        message = "some of these cards are in x86-64 hosts, and some in aarch64 hosts."
        raise BadInput(message, "ask for each kind by itself, or add --arch.")
    return ARM if ARM in arches else pasted.settings.get("arch", X86)


def one_for_each_package(pins: Iterable[Pin]) -> tuple[Pin, ...]:
    by_name: dict[str, Pin] = {}
    for pin in pins:
        earlier = by_name.get(pin.name)
        if not (both := joined(earlier, pin) if earlier else pin):
            fix = "keep one of the two."
            raise BadInput(f"{pin.name} is pinned twice: {earlier} and {pin}.", fix)
        by_name[pin.name] = both
    return tuple(by_name.values())


def _hashes(mentions: Iterable[Mention]) -> dict[str, frozenset[str]]:
    """A lock may hold a version of a package for each Python."""
    hashes: dict[str, frozenset[str]] = {}
    for mention in (mention for mention in mentions if mention.hashes):
        hashes[mention.name] = mention.hashes.union(hashes.get(mention.name, ()))
    return hashes


def make_request(
    pins: Iterable[str],
    report: str | None = None,
    source: str | None = None,
    *,
    target: str | Iterable[str] = (),
    backend: str | Iterable[str] = (),
    dtype: str | None = None,
    as_of: object = None,
    is_installed: bool = False,
    arch: str | None = None,
    default_target: Sequence[str] = (),
    compat: bool = False,
    variables: Iterable[str] = (),
    arguments: ServeArguments | None = None,
    **versions: object,
) -> Request:
    """Arguments win over the report. `versions` are python, driver and glibc."""
    text = Source(source or "the report", Path(source).parent if source and source != "-" else None)
    pasted = Pasted() if report is None else read_pasted(report, text)
    server = pasted.server or Server()
    arguments = ServeArguments((*server.arguments.words, *(arguments.words if arguments else ())))
    given = list(map(_pin, pins))
    given_names = {pin.name for pin in given}
    kept = [mention for mention in pasted.packages if mention.name not in given_names]
    named = (*kept, *pasted.constraints, *pasted.overrides)
    unreadable = {each.name: each for each in named if each.unread and each.name not in given_names}
    remarks = list(pasted.remarks)
    if is_installed and pasted.server:  # Its image stands for the packages that it names.
        if kept:
            names = first_few([mention.name for mention in kept])
            remarks.append(f"its pins of {names}, since what is installed is judged")
        kept, unreadable = [], {}
    if is_installed and (given or kept or as_of):
        fix = "leave out the pins, --from and --as-of."
        raise BadInput("an environment or an image is judged as it is.", fix)
    if not (given or kept or is_installed):
        fix = "give pins such as vllm==0.11.2, or --from FILE."
        raise BadInput("there is nothing to check.", fix)
    target = _words(target) or ([] if pasted.gpus else default_target)
    targets = tuple(dict.fromkeys(map(Target, map(target_named, target)))) or _targets_of(pasted)
    if not targets:
        raise BadInput("no GPU is named.", "add --target, as in --target t4.")
    settings = {key: shaped(key, versions.get(key) or pasted.settings.get(key)) for key in _SHAPES}
    of_conda = [each for each in pasted.of_conda if each.name not in given_names]
    listing = [*kept, *of_conda] if pasted.is_listing else []
    return Request(
        arch=_arch(arch, pasted, target or pasted.gpus),
        pythons=tuple(pasted.pythons),
        listed=frozenset(mention.name for mention in listing),
        is_whole=pasted.is_whole and not given,  # A new pin may bring dependencies of its own.
        hashes=_hashes(kept),
        of_conda=tuple(of_conda),
        compat=compat,
        variables={**server.variables, **parse_variables(variables)},
        model=server.model,
        arguments=arguments,
        constraints=tuple(each.pin for each in pasted.constraints if each.name not in given_names),
        overrides=tuple(each.pin for each in pasted.overrides if each.name not in given_names),
        excluded=tuple(name for name in pasted.excluded if name not in given_names),
        installs=_with_pins(pasted.installs, given),
        remarks=tuple(remarks),
        other_files=tuple(text.opened),
        pins=(*(mention.pin for mention in kept if mention.name not in unreadable), *given),
        targets=targets,
        target_names=tuple(target or pasted.gpus),
        backends=tuple(map(backend_named, _words(backend))),
        dtype=_dtype(arguments.get("--dtype") or dtype),
        # A report tells of an installation that was made earlier. Pins would be installed today.
        as_of=_as_of(as_of or pasted.as_of or ("release" if pasted.is_listing else "today")),
        unreadable=tuple(unreadable.values()),
        passed_over=tuple(pasted.passed_over),
        indexes=tuple(pasted.indexes),
        python=settings["python"],
        driver=settings["driver"],
        glibc=settings["glibc"],
        nvcc=pasted.settings.get("nvcc"),
    )


if TYPE_CHECKING:  # What a run imports would add a quarter to the time of an audit.
    from smokehouse.run.runners import Runner


@dataclass(frozen=True)
class Subject:
    installation: Installation
    runner: Callable[[], Runner]  # For pins, calling it installs them.
    understood: Mapping[str, str]  # how it was come by
    doubted_indexes: Sequence[str] = ()
    wheels: Sequence[Wheel] = ()  # if it was resolved from pins
    remarks: Sequence[str] = ()  # the request's, and those that resolving it added


def stack_for(request: Request, name: str, python: str, base: str = "") -> Stack:
    return Stack(
        name=name,
        python=python,
        base=base,
        pins=(*request.pins, *(Pin(mention.name) for mention in request.unreadable)),
        targets=request.targets,
        matrix_file=Path("matrix.yaml"),
        arch=request.arch,
        as_of=request.as_of,
        env=dict(request.variables),
        models={"": Model.model_construct(args=list(request.arguments.words))},
        overrides=request.overrides,
        constraints=request.constraints,
        target_names=request.target_names,
        compat=request.compat and request.targets[0].is_gpu,
        promises=dict.fromkeys(request.backends, request.targets),
        drivers=dict.fromkeys(request.targets, request.driver) if request.driver else {},
    )
