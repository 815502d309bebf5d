"""What `check` judges: pins, an environment or an image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from smokehouse.adhoc.request import Request
from smokehouse.audit.installation import Installation
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.wheel import Wheel

if TYPE_CHECKING:  # What a run imports would add a quarter to the time of an audit.
    from smokehouse.run.runners import Runner


@dataclass(frozen=True)
class Subject:
    installation: Installation
    runner: Callable[[], Runner]  # For pins, calling it installs them.
    understood: Mapping[str, str]  # how it was come by
    doubted_indexes: Sequence[str] = ()
    wheels: Sequence[Wheel] = ()  # if it was resolved from pins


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
        target_names=request.target_names,
        compat=request.compat and request.targets[0].is_gpu,
        promises=dict.fromkeys(request.backends, request.targets),
        drivers=dict.fromkeys(request.targets, request.driver) if request.driver else {},
    )
