"""The files that are copied to where the probes run."""

import json
from importlib.resources import files
from pathlib import Path

from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.layout import (
    BACKEND_MODULES,
    LAYOUT,
    LIBRARIES,
    MODULES,
    OPS,
)
from smokehouse.smoke.plan import Plan

SHIPPED = (
    *("probes/**/*.py", "engines/vllm/probes/**/*.py", "engines/vllm/runtime/fallback.py"),
    *("virtual_gpu/*.py", "virtual_gpu/api/*.txt", "virtual_gpu/c/**/*.[ch]"),
    "virtual_gpu/cuda/*.cu",
)


def probe_files(plan: Plan) -> dict[str, bytes]:
    """The part of this package that the probes need, with their plan and vLLM's layout."""
    root = Path(str(files("smokehouse")))
    packages = ("", "engines/", "engines/vllm/", "engines/vllm/runtime/")
    shipped = {f"{package}__init__.py": b"" for package in packages}  # Ours import the host's code.
    for pattern in SHIPPED:
        for source in sorted(root.glob(pattern)):
            shipped[source.relative_to(root).as_posix()] = source.read_bytes()
    layout = {
        "modules": MODULES,
        "backends": BACKEND_MODULES,
        "libraries": LIBRARIES,
        "ops": OPS,
        "spellings": {name: backend.spellings for name, backend in BACKENDS.items()},
        "variables": LAYOUT["variables"],
    }
    shipped["engines/vllm/probes/layout.json"] = json.dumps(layout).encode()
    in_package = {f"smokehouse/{name}": content for name, content in shipped.items()}
    probes = [dict(probe) for probe in plan["probes"]]
    for probe in probes:  # Files of this machine that it needs, by their names there.
        in_package |= {name: path.read_bytes() for name, path in probe.pop("attached", {}).items()}
    return in_package | {"plan.json": json.dumps(plan | {"probes": probes}).encode()}
