"""What is sent to where the stack is installed: the probes, and the script that describes it."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.layout import BACKEND_MODULES, LAYOUT, LIBRARIES, MODULES, OPS
from smokehouse.engines.vllm.symptoms import FIGURES
from smokehouse.errors import Unavailable, tail
from smokehouse.files import PACKAGE
from smokehouse.portable import inventory
from smokehouse.run.protocol import PLAN_FILE, Plan
from smokehouse.stored import Frozen

FOLDER = "/smokehouse-probes"  # in a container
ARGUMENTS = ("-m", "smokehouse.probes")
SHIPPED = (
    *("portable/*.py", "run/protocol.py"),
    *("probes/**/*.py", "engines/vllm/probes/**/*.py", "engines/vllm/runtime/fallback.py"),
    *("virtual_gpu/[!c]*.py", "virtual_gpu/api/*.txt", "virtual_gpu/c/**/*.[ch]"),
    *("virtual_gpu/cuda/*.cu", "virtual_gpu/compute/*.py", "virtual_gpu/lazy/*.py"),
    "engines/vllm/references/*.py",
)
SCRIPT = ("-B", "-s", "-c", Path(inventory.__file__).read_text(encoding="utf-8"))


def probe_files(plan: Plan) -> dict[str, bytes]:
    """The part of this package that the probes need, with their plan and vLLM's layout."""
    packages = ("", "run/", "engines/", "engines/vllm/", "engines/vllm/runtime/")
    shipped = {f"{package}__init__.py": b"" for package in packages}  # Ours import the host's code.
    for pattern in SHIPPED:
        for source in sorted(PACKAGE.glob(pattern)):
            shipped[source.relative_to(PACKAGE).as_posix()] = source.read_bytes()
    layout = {
        "modules": MODULES,
        "backends": BACKEND_MODULES,
        "libraries": LIBRARIES,
        "ops": OPS,
        "spellings": {name: backend.spellings for name, backend in BACKENDS.items()},
        "variables": LAYOUT["variables"],
        "load-formats": LAYOUT["load-formats"],
        "plugins": [LAYOUT["packages"]["plugin-groups"], *LAYOUT["packages"]["plugin-loaders"]],
        "figures": FIGURES,
    }
    shipped["engines/vllm/probes/layout.json"] = json.dumps(layout).encode()
    in_package = {f"smokehouse/{name}": content for name, content in shipped.items()}
    for probe in plan.probes:
        in_package |= {name: Path(path).read_bytes() for name, path in probe.attached.items()}
    probes = tuple(replace(probe, attached={}) for probe in plan.probes)
    return in_package | {PLAN_FILE: pickle.dumps(replace(plan, probes=probes), protocol=4)}


class Inventory(Frozen):
    python: str
    arch: str
    folders: tuple[str, ...]  # those with packages, in the order of importing
    sources: tuple[str, ...]  # the other folders that are imported from, such as editable ones
    glibc: str
    libraries: tuple[str, ...]
    compilers: dict[str, str]  # their versions; Python.h counts as one


def read_inventory(output: bytes, subject: object, fix: str) -> Inventory:
    text = output.decode(errors="replace").strip()
    try:
        return Inventory.model_validate_json(text.rpartition("\n")[2])
    except ValidationError:
        raise Unavailable(f"the Python of {subject} does not run:\n{tail(text, 5)}", fix) from None
