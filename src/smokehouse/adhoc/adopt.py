"""A stack as an entry of a matrix, and a matrix for the environment that a team runs today."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from smokehouse.adhoc.pinned import from_pins
from smokehouse.adhoc.request import Request
from smokehouse.audit.installation import Installation
from smokehouse.audit.package import Package
from smokehouse.engines.vllm.serve_arguments import OF_THE_ADDRESS, without_secrets
from smokehouse.errors import first_few
from smokehouse.hardware.targets import X86, find_target
from smokehouse.matrix.pins import PIN_KEYS, Pin
from smokehouse.matrix.stack import Stack
from smokehouse.matrix.starter import starter_text
from smokehouse.progress import Progress

_KEYS = {package: key for key, package in PIN_KEYS.items()}
_NAME = "production"  # It becomes the tag, which outlives upgrades, so it has no version.


def entry_of(stack: Stack, packages: Mapping[str, Package], own: dict[str, Any]) -> dict[str, Any]:
    """`own` has the settings that are not of the fleet. Those that are empty are left out."""
    torch = packages.get("torch")
    built_for = torch.build_info("cuda") if torch else None
    settings = {
        "python": stack.python,
        "arch": None if stack.arch == X86 else stack.arch,
        "cuda": built_for,
        **{name: packages[name].version for name in ("vllm", "torch") if name in packages},
        # Forward compatibility depends on the product.
        "targets": list(stack.target_names if stack.compat else map(str, stack.targets)),
        "compat": stack.compat,
        "driver": next(iter(stack.drivers.values()), None),
        "backends": {name: list(map(str, targets)) for name, targets in stack.promises.items()},
        **own,
    }
    return {key: value for key, value in settings.items() if value}


def _as_installed(pin: Pin, installation: Installation) -> Pin:
    """The default index has torch 2.7.1+cu126 as 2.7.1, and a bare name has taken a version."""
    package = installation.packages.get(pin.name)
    if pin.file or not (package and package.version):
        return pin
    return Pin(pin.name, f"=={package.version}", pin.extras)


def _written(pin: Pin, folder: Path) -> str:
    """A path starts from the matrix's folder, so that it holds in every checkout."""
    if pin.path:
        return os.path.relpath(pin.path, folder)
    return pin.url or pin.requirement()


def _of_the_server(request: Request, folder: Path) -> dict[str, Any]:
    """A secret has only a stand-in here, and belongs in no matrix."""
    settings: dict[str, Any] = {"env": without_secrets(request.variables)}
    if model := request.model:
        is_a_folder = model.startswith((".", "/", "~")) or Path(model).exists()
        place = model if Path(model).is_absolute() else os.path.relpath(model, folder)
        own: dict[str, Any] = {"path": place} if is_a_folder else {"hub": model}
        arguments = request.arguments.without_secrets().without(*OF_THE_ADDRESS)
        own |= {"args": list(arguments.words)} if arguments.words else {}
        own |= {"gpus": arguments.cards} if arguments.cards > 1 else {}
        name = re.sub(r"[^a-z0-9.]+", "-", Path(model).name.lower()).strip("-.")[:60]
        settings["models"] = {name or "model": own}
    return settings


def _settings(request: Request, installation: Installation, folder: Path) -> dict[str, Any]:
    """Its conflicts become overrides, and what it lacks is omitted, so that it locks as it is."""
    packages = installation.packages
    of_conda = [each.pin for each in request.of_conda if each.name in packages]
    pins = {p.name: _as_installed(p, installation) for p in (*of_conda, *installation.stack.pins)}
    overrides, omit = {}, {}
    for _, declared in installation.unmet_requirements:
        if declared.name in packages:
            pin = pins.get(declared.name) or _as_installed(Pin(declared.name), installation)
            overrides[declared.name] = _written(pin, folder)
        else:
            omit[declared.name] = "It was not installed, or it has no wheel."
    settings: dict[str, Any] = {
        _KEYS[name]: _written(pin, folder) if pin.file else pin.version or pin.specifier
        for name, pin in pins.items()
        if name in _KEYS
    }
    settings["vllm"] = settings["vllm"] or ">=0"  # It was installed from a checkout.
    others = [pin for name, pin in sorted(pins.items()) if name not in _KEYS or pin.extras]
    if all(map(find_target, request.target_names)):  # A product's name tells its memory.
        settings["targets"] = list(request.target_names)
    settings["packages"] = [_written(pin, folder) for pin in others]
    settings["constraints"] = [pin.requirement() for pin in request.constraints if pin.specifier]
    return settings | {"overrides": sorted(overrides.values()), "omit": omit}


def _remarks(request: Request, installation: Installation) -> Iterator[str]:
    for why, _ in installation.unread.values():
        yield f"{' '.join(why.split())} Name its wheel or its index here before you lock."
    if request.indexes:
        yield f"The source names {first_few(request.indexes)}. Tie its packages to it in `indexes`."
    if without_secrets(request.variables) != request.variables or (
        request.arguments.without_secrets() != request.arguments
    ):
        yield "The command's secrets are left out. Give them when the container starts."
    unused = [each for each in request.of_conda if each.name not in installation.packages]
    if passed_over := [*request.remarks, *(each.pin for each in (*request.passed_over, *unused))]:
        yield f"Left out, as no part of this stack: {first_few(passed_over, 10)}."


def matrix_for(request: Request, folder: Path, progress: Progress) -> str:
    remarks = []
    names = [pin.name for pin in request.pins] + [each.name for each in request.unreadable]
    if "vllm" not in names:
        remarks.append("The source names no vLLM, so this is the newest that fits its packages.")
        request = replace(request, pins=(*request.pins, Pin("vllm")), is_whole=False)
    subject = from_pins(request, progress)
    installation = subject.installation
    settings = _settings(request, installation, folder) | _of_the_server(request, folder)
    if subject.understood["as-of"] == "today":
        settings["as-of"] = "none"
    starter = yaml.safe_load(starter_text("matrix.yaml"))["defaults"]
    if starter["python"] == installation.stack.python:
        settings = {"base": starter["base"], **settings}
    remarks += _remarks(request, installation)
    for remark in remarks:
        progress.note(remark)
    entry = entry_of(installation.stack, installation.packages, settings)
    head = starter_text("matrix.yaml").partition("defaults:")[0]
    comments = "".join(f"# {remark}\n" for remark in remarks)
    return head + comments + yaml.safe_dump({"stacks": {_NAME: entry}}, sort_keys=False)
