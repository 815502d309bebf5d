"""Finding a Python of another version than ours."""

import os
from functools import cache
from pathlib import Path

from uv import find_uv_bin

from smokehouse.parallel import run_child


def with_pythons(version: str) -> dict[str, str]:
    """Variables for uv. pyenv puts only its selected version on the PATH."""
    variables = {name: value for name, value in os.environ.items() if name != "UV_VENV_SEED"}
    pyenv = Path(variables.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [variables.get("PATH", ""), *map(str, pyenv.glob(f"versions/{version}.*/bin"))]
    return variables | {"PATH": os.pathsep.join(folders)}


@cache
def find_python(version: str) -> str:
    """Its path, or nothing. None is downloaded."""
    command = [find_uv_bin(), "python", "find", "--no-project", "--no-config", f"cpython{version}"]
    done = run_child(*command, env=with_pythons(version))
    return done.stdout.strip()
