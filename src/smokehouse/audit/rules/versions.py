"""`requirement` and `companion`: whether the versions belong together."""

import re
from collections import defaultdict
from collections.abc import Iterator

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import Finding, Guess, error_if
from smokehouse.audit.package import Package
from smokehouse.errors import first_few


def requirement(deployment: Deployment) -> Iterator[Finding]:
    installation = deployment.installation
    demands: dict[str, list[tuple[Package, str]]] = defaultdict(list)
    for package, declared in installation.unmet_requirements:
        if declared.name in installation.packages:
            demands[declared.name].append((package, str(declared.specifier)))
        elif installation.is_whole and not installation.is_image:
            message = f"{package} requires {declared.name}, which is not installed."
            yield Finding("requirement", "warning", declared.name, message, "install it.")
        elif not installation.is_image:  # A matrix has given its reason for what it omits.
            message = f"{package} requires {declared.name}, of which the index has no wheel. "
            message += "It was left out of this check."
            fix = f"build a wheel of it for `packages`, or write `omit: {{{declared.name}: why}}`."
            yield Finding("requirement", "warning", declared.name, message, fix)
    for name, own in demands.items():
        yield _other_version(deployment, installation.packages[name], own)


def _other_version(
    deployment: Deployment, installed: Package, demands: list[tuple[Package, str]]
) -> Finding:
    name, installation = installed.name, deployment.installation
    is_override = installation.is_image or any(name == p.name for p in installation.stack.overrides)
    demands.sort(key=lambda demand: demand[0] is not deployment.server)
    wants = [f"{declarer} requires {name}{specifier}" for declarer, specifier in demands]
    involved = {name, *(declarer.name for declarer, _ in demands)}
    message = f"{first_few(wants)}, and the stack has {installed.version}"
    message += " by an override." if is_override else "."
    # It was installed all the same, and the other rules say whether it works.
    is_forced = is_override or name in deployment.installation.listed
    severity = error_if(involved & deployment.used_packages and not is_forced)
    declarer, specifier = demands[0]
    fix = deployment.pin_advice(declarer.name)
    fix = fix or Guess(f"{name}{specifier}", f", which {declarer} declares")
    return Finding.guessing("requirement", severity, name, message, fix)


def companion(deployment: Deployment) -> Iterator[Finding]:
    yield from _flashinfer_parts(deployment)
    yield from _build_tags(deployment)
    torch, claimed = deployment.packages.get("torch"), deployment.installation.stack.cuda
    if torch and claimed and (linked := torch.build_info("cuda")) not in (None, claimed):
        message = f"The stack says CUDA {claimed}, and torch/version.py of {torch} says {linked}."
        fix = f'write `cuda: "{linked}"`, or try a torch that was built for CUDA {claimed}.'
        yield Finding("companion", "error", "torch", message, fix)


def _flashinfer_parts(deployment: Deployment) -> Iterator[Finding]:
    packages = deployment.packages
    flashinfer = packages.get("flashinfer-python") or packages.get("flashinfer")
    if not (flashinfer and flashinfer.version):
        return
    version = flashinfer.version.partition("+")[0]
    for name in ("flashinfer-cubin", "flashinfer-jit-cache"):
        part = packages.get(name)
        if not part or part.version.partition("+")[0] in ("", version):
            continue
        # vLLM imports FlashInfer to weigh it as a backend, and catches only ImportError.
        raises = not flashinfer.facts or flashinfer.build_info("checks-companions")
        message = f"{part} does not match {flashinfer}."
        if not flashinfer.facts:
            message += " That was not read, but recent releases raise at import when they differ."
        elif raises:
            message += " flashinfer/jit/env.py raises at import when they differ."
        fix = Guess(f"{name}=={version}", f", to match {flashinfer}")
        yield Finding.guessing("companion", error_if(raises), name, message, fix)


def _build_tags(deployment: Deployment) -> Iterator[Finding]:
    """A local version such as +cu121torch2.2 says what a wheel was built for."""
    torch = deployment.packages.get("torch")
    if not (torch and torch.version):
        return
    torch_cuda = torch.build_info("cuda") or "".join(re.findall(r"\+cu(\d+)", torch.version))
    tags = (
        ("torch", r"(?:torch|pt)(\d\.\d+)", ".".join(torch.version.split(".")[:2])),
        ("CUDA", r"cu(\d\d)", torch_cuda[:2]),
    )
    for package in deployment.packages.values():
        local_version = package.version.partition("+")[2]
        for kind, pattern, ours in tags:
            found = re.search(pattern, local_version)
            if found and ours not in ("", found[1]) and package is not torch:
                is_used = package.name in deployment.used_packages or deployment.loads_late(package)
                message = f"By its version number, {package} was built for {kind} {found[1]}, "
                message += f"not this stack's {ours}."
                fix = f"try the build of {package.name} for {kind} {ours}."
                yield Finding("companion", error_if(is_used), package.name, message, fix)
