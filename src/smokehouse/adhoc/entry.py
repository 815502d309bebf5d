"""A stack as an entry of a matrix."""

from collections.abc import Mapping
from typing import Any

from smokehouse.audit.package import Package
from smokehouse.hardware.targets import X86
from smokehouse.matrix.stack import Stack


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
    name = "vllm" + packages["vllm"].version.partition("+")[0]
    if built_for or not stack.is_gpu:
        name += f"-cu{built_for.replace('.', '')}" if built_for else "-cpu"
    return {name: {key: value for key, value in settings.items() if value}}
