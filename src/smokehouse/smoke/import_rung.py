"""The import rung: which probes a stack gets, and what their answers mean for each cell."""

import json
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from smokehouse.errors import redact, tail
from smokehouse.hardware.backends import BACKENDS
from smokehouse.hardware.systems import System
from smokehouse.hardware.targets import Target
from smokehouse.image.contents import LOCK_IN_IMAGE
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.results.cells import Check

DEADLINE = 300.0  # seconds a probe; the slowest takes 50 on two busy cores with no bytecode
MARKER = "smokehouse-probe: "
ARGUMENTS = ("-m", "smokehouse_probes", "plan.json")

Plan = dict[str, Any]


def plan_for(
    stack: Stack, lock: Lock, targets: Sequence[Target], deadline: float, system: System | None
) -> Plan:
    """The image is one for all targets, so a backend is probed if any of them is promised it.

    `system` is what the audit assumed of the image. On the host there is none to check.
    """
    on_host = system is None
    profile = (
        {"glibc": system.glibc, "glibcxx": system.glibcxx, "libraries": sorted(system.libraries)}
        if system
        else {}
    )

    def expected(backend: str, *packages: str) -> bool:
        return stack.is_gpu and (backend in stack.promises or any(map(lock.package, packages)))

    versions = {
        "python": lock.python,
        "versions": {wheel.name: wheel.version for wheel in lock.packages},
        "hashes": {wheel.name: wheel.sha256 for wheel in lock.packages},
        "lock_file": None if on_host else LOCK_IN_IMAGE,
    }
    candidates = [
        ("versions", "versions", True, versions),
        ("system", "system", not on_host, profile),
        ("device", "device", True, {"cuda": stack.cuda}),
        ("extensions", "extensions", True, {"on_host": on_host}),
        ("flash-attn-op", "flash_attention", stack.is_gpu, {"promised": expected("flash-attn")}),
        (
            "flashinfer-wrappers",
            "flashinfer_wrappers",
            expected("flashinfer", "flashinfer-python", "flashinfer"),
            {},
        ),
        ("xformers-operators", "xformers_operators", expected("xformers", "xformers"), {}),
        ("triton-backend", "triton_backend", expected("triton"), {}),
        ("server", "server", True, {}),
    ]
    return {
        "deadline": deadline,
        "targets": {target.name: target.capability for target in targets},
        "probes": [
            {"name": name, "module": module, "expect": expect}
            for name, module, applies, expect in candidates
            if applies
        ],
    }


def longest_run(plan: Plan) -> float:
    return float(60 + (plan["deadline"] + 5) * len(plan["probes"]) * len(plan["targets"]))


def probe_files(plan: Plan) -> dict[str, bytes]:
    sources = Path(str(files("smokehouse.probes"))).glob("*.py")
    package = {f"smokehouse_probes/{source.name}": source.read_bytes() for source in sources}
    return package | {"plan.json": json.dumps(plan).encode()}


def checks_from(plan: Plan, output: Iterable[bytes]) -> dict[str, list[Check]]:
    """Each target's checks. A probe that gave no answer is `not-run`."""
    answers: dict[tuple[str, str], Check] = {}
    noise = []
    for line in b"".join(output).decode(errors="replace").split("\n")[:-1]:
        if not line.startswith(MARKER):
            noise.append(line)
            continue
        answer = json.loads(line.removeprefix(MARKER))
        for target in answer.pop("targets"):
            texts = {key: redact(answer[key]) for key in ("detail", "log")}
            answers[target, answer["name"]] = Check(rung="import", **answer | texts)
    detail = "the probes stopped before this one.\n" + redact(tail("\n".join(noise), 10))
    checks = {}
    for name in plan["targets"]:
        found = [
            answers.get((name, probe["name"]))
            or Check(rung="import", name=probe["name"], outcome="not-run", detail=detail.strip())
            for probe in plan["probes"]
        ]
        checks[name] = [_with_limits(check, Target(name)) for check in found]
    return checks


def _with_limits(check: Check, target: Target) -> Check:
    loads = (
        check.name == "flash-attn-op" and check.outcome == "pass" and "torch.ops" in check.detail
    )
    if not loads or BACKENDS["flash-attn"].runs_on(target):
        return check
    lowest = BACKENDS["flash-attn"].lowest_capability
    limit = f"FlashAttention 2 loads but cannot run on {target}: it needs sm{lowest} or later."
    return check.model_copy(update={"detail": f"{check.detail} {limit}"})
