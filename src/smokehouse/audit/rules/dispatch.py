"""Packages whose Python picks a library by the card's capability, or by torch's CUDA."""

import ast
import operator
import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from smokehouse.audit.deployment import Deployment, cuda_of
from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.linkage import Binary
from smokehouse.audit.package import POLICY
from smokehouse.audit.python.source import Source
from smokehouse.hardware.cuda import code_runs_on
from smokehouse.hardware.systems import numbers

_FEWEST_BUILDS = 2
_OPERATORS = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def _value(node: ast.expr, capability: int) -> tuple[int, ...] | None:
    match node:
        case ast.Call(func=ast.Attribute(attr="get_device_capability")):
            return divmod(capability, 10)
        case ast.Tuple(elts=[ast.Constant(value=int(major)), ast.Constant(value=int(minor))]):
            return major, minor
    return None


def _admits(function: ast.FunctionDef, capability: int) -> bool:
    """Whether it compares the capability, and each comparison holds."""
    outcomes = []
    for node in ast.walk(function):
        if isinstance(node, ast.Compare):
            values = [_value(each, capability) for each in (node.left, *node.comparators)]
            for op, (left, right) in zip(node.ops, pairwise(values), strict=True):
                if left and right and type(op) in _OPERATORS:
                    outcomes.append(_OPERATORS[type(op)](left, right))
    return bool(outcomes) and all(outcomes)


def _newest_kernels_run(binary: Binary, capability: int) -> bool:
    """A library with kernels for several generations launches the newest that the card reaches."""
    codes = [code for units in binary.library.units for code in units.codes]
    reached = [code for code in codes if code.architecture <= capability]
    generation = max((code.architecture for code in reached), default=0)
    return any(
        code_runs_on(capability, generation, code.suffix, bool(code.ptx))
        for code in reached
        if code.architecture == generation
    )


def dispatch(deployment: Deployment) -> Iterator[Finding]:
    target = deployment.target
    for rule in POLICY["dispatcher"]:
        package = deployment.packages.get(rule["package"])
        if not (package and target.is_gpu and deployment.calls(package)):
            continue
        source = Source(partial(package.text_of, rule["file"]), "")
        function = source.function(rule["function"])
        is_on = re.search(rule["switch"], source.outline)
        if not (function and is_on and _admits(function, target.capability)):
            continue
        for binary in deployment.linkage.of_package[package.name]:
            is_picked = re.fullmatch(rule["library"], binary.library.path) and binary.library.units
            if is_picked and not _newest_kernels_run(binary, target.capability):
                message = f"On {target}, {rule['file']} picks {binary}, which is for other cards."
                fix = f"try a later {package.name}, or drop the target."
                yield Finding("kernel-arch", "error", package.name, message, fix)


def no_build_for_cuda(deployment: Deployment) -> Iterator[Finding]:
    """bitsandbytes loads the build that is named for torch's CUDA, or else one with no kernels."""
    torch = deployment.packages.get("torch")
    wanted = numbers((torch and torch.build_info("cuda")) or "")[:2]
    if not (wanted and deployment.target.is_gpu):
        return
    for name in sorted(deployment.used_packages & deployment.linkage.of_package.keys()):
        builds = {each: own for each in deployment.entry_points(name) if (own := cuda_of(each))}
        versions = sorted({(major, minor) for major, minor in builds.values() if minor is not None})
        if len(versions) < _FEWEST_BUILDS or wanted in versions:
            continue
        package, have = deployment.packages[name], ", ".join(f"{a}.{b}" for a, b in versions)
        message = f"{package} has builds for CUDA {have}, and {torch} has {wanted[0]}.{wanted[1]}."
        # Some releases take the nearest build, which is a way out only if that one loads.
        is_certain = not any(map(deployment.linkage.is_sound, builds))
        is_meant = name in deployment.installation.meant and not deployment.installation.unread
        fix = f"try a later {name}."
        yield Finding("library", error_if(is_certain and is_meant), name, message, fix)
