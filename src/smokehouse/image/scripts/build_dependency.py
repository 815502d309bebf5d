"""build_dependency.py requirements|wheel FOLDER: call this source's build backend."""

import importlib
import json
import sys
from functools import reduce
from pathlib import Path


def main(wanted: str, output: str) -> None:
    system = json.loads(Path(__file__).with_name("build-system.json").read_bytes())
    sys.path[:1] = [str(Path(path).absolute()) for path in system.get("backend-path", ())]
    module, _, inner = system.get("build-backend", "setuptools.build_meta:__legacy__").partition(
        ":"
    )
    backend = reduce(getattr, filter(None, inner.split(".")), importlib.import_module(module))
    Path(output).mkdir()
    if wanted == "wheel":
        backend.build_wheel(output)
    else:
        requirements: list[str] = getattr(backend, "get_requires_for_build_wheel", list)()
        Path(output, "requirements.json").write_text(json.dumps(requirements))


if __name__ == "__main__":
    main(*sys.argv[1:])
