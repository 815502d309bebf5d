"""`requirement` and `companion`: whether the versions belong together."""

import re
from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if, some
from smokehouse.audit.scene import Scene
from smokehouse.matrix.pins import marker_holds


def requirement(scene: Scene) -> Iterator[Finding]:
    subject = scene.subject
    against: dict[str, list[tuple[str, str]]] = {}
    for package, declared in scene.survey.doubtful_requirements:
        if not marker_holds(str(declared.marker or ""), subject.stack.python):
            continue
        if declared.name in subject.packages:
            against.setdefault(declared.name, []).append((package.name, str(declared.specifier)))
        elif not subject.is_image:  # A matrix has given its reason for what it omits.
            yield Finding(
                "requirement",
                "warning",
                declared.name,
                f"{package} requires {declared.name}, of which the index has no wheel. "
                "It was left out of this check.",
                f"build a wheel of it for `packages`, or write `omit: {{{declared.name}: why}}`.",
            )
    for name, demands in against.items():
        demands.sort(key=lambda demand: demand[0] != "vllm")
        wants = [
            f"{subject.packages[who]} requires {name}{specifier}" for who, specifier in demands
        ]
        matters = (
            any(who in scene.used_packages for who, _ in demands) or name in scene.used_packages
        )
        yield Finding(
            "requirement",
            error_if(matters and not subject.is_image),
            name,
            f"{some(wants)}, and the stack has {subject.packages[name].version}"
            + (" by an override." if subject.is_image else "."),
            subject.pin_advice(demands[0][0])
            or f"pin {name}{demands[0][1]}, or move {demands[0][0]} to a release that takes it.",
        )


def companion(scene: Scene) -> Iterator[Finding]:
    yield from _flashinfer_parts(scene)
    yield from _build_tags(scene)
    torch, claimed = scene.packages.get("torch"), scene.subject.stack.cuda
    if torch and claimed and (linked := torch.stamp("cuda")) not in (None, claimed):
        yield Finding(
            "companion",
            "error",
            "torch",
            f"The stack says CUDA {claimed}, and torch/version.py of {torch} says {linked}.",
            f'write `cuda: "{linked}"`, or pin a torch that was built for CUDA {claimed}.',
        )


def _flashinfer_parts(scene: Scene) -> Iterator[Finding]:
    flashinfer = scene.subject.package_for("flashinfer")
    for name in ("flashinfer-cubin", "flashinfer-jit-cache"):
        part = scene.packages.get(name)
        if not (flashinfer and part and flashinfer.version and part.version):
            continue
        version = flashinfer.version.partition("+")[0]
        if part.version.partition("+")[0] != version:
            # vLLM imports FlashInfer to weigh it as a backend, and catches only ImportError.
            raises = not flashinfer.facts or flashinfer.stamp("checks-companions")
            yield Finding(
                "companion",
                error_if(raises),
                name,
                f"{part} does not match {flashinfer}."
                + (" flashinfer/jit/env.py raises at import when they differ." if raises else ""),
                f"pin {name}=={version}, or remove it.",
            )


def _build_tags(scene: Scene) -> Iterator[Finding]:
    """A local version such as +cu121torch2.2 says what a wheel was built for."""
    torch = scene.packages.get("torch")
    if not (torch and torch.version):
        return
    torch_cuda = torch.stamp("cuda") or "".join(re.findall(r"\+cu(\d+)", torch.version))
    have = {"torch": ".".join(torch.version.split(".")[:2]), "CUDA": torch_cuda[:2]}
    for package in scene.packages.values():
        local = package.version.partition("+")[2]
        for kind, pattern in (("torch", r"(?:torch|pt)(\d\.\d+)"), ("CUDA", r"cu(\d\d)")):
            found = re.search(pattern, local)
            if found and have[kind] not in ("", found[1]) and package is not torch:
                is_used = package.name in scene.used_packages or (
                    package.name == "flashinfer-jit-cache" and "flashinfer" in scene.backends
                )
                yield Finding(
                    "companion",
                    error_if(is_used),
                    package.name,
                    f"{package} was built for {kind} {found[1]}, not this stack's {have[kind]}.",
                    f"pin the build of {package.name} for {kind} {have[kind]}.",
                )
