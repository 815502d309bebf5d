"""The product as users get it: installed somewhere else, with no checkout beside it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from uv import find_uv_bin

MACHINE = dict(os.environ)  # before any fixture points it at the local index


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_init_lock_build_and_smoke(buildable, request, tmp_path, source):
    root, copy, venv = request.config.rootpath, tmp_path / "copy", tmp_path / "venv"
    for name in ("src", "templates"):
        shutil.copytree(root / name, copy / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(root / name, copy)
    uv = [find_uv_bin(), "--system-certs"]
    if source == "wheel":
        run(*uv, "build", "--python", sys.executable, copy, env=MACHINE)  # by way of the sdist
        (requirement,) = copy.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            run("git", *identity, *step, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, venv, env=MACHINE)
    run(*uv, "pip", "install", "--python", venv, requirement, env=MACHINE)
    shutil.rmtree(copy)

    folder = tmp_path / "theirs"
    folder.mkdir()
    run(venv / "bin/smokehouse", "init", cwd=folder)
    if source == "git":  # From here on it is the copy that the workflows would install.
        action = yaml.safe_load((folder / ".github/actions/smokehouse/action.yml").read_text())
        variables = {"SOURCE": "", "RUNNER_TEMP": tmp_path, "GITHUB_PATH": tmp_path / "path"}
        variables |= {"GITHUB_ACTION_PATH": folder / ".github/actions/smokehouse"}
        variables |= {"PATH": f"{Path(uv[0]).parent}:{MACHINE['PATH']}", "UV_SYSTEM_CERTS": 1}
        job = MACHINE | {name: str(value) for name, value in variables.items()}
        run("bash", "-ec", action["runs"]["steps"][-1]["run"], cwd=folder, env=job)
        venv = Path((tmp_path / "path").read_text().strip()).parent
    shutil.copy(buildable.folder / "matrix.yaml", folder)
    for session in ("lock", "build-images"):
        run(venv / "bin/nox", "-s", session, cwd=folder)
    output = run(venv / "bin/nox", "-s", "smoke", "--", "sm75", cwd=folder)
    assert f"✓ {buildable.name} on sm75, in a container" in output
