"""The image in the manifests of upstream's: their mounts, their commands and their Dockerfiles."""

import json
import os
import subprocess
import sys
from importlib import resources

import pytest

from fixtures import small_stack
from fixtures.wheels import make_wheel

MOUNT = "/root/.cache/huggingface"


@pytest.fixture
def start(buildable, docker, tmp_path):
    """What vLLM was started with, or the refusal."""
    buildable.ok("build")
    (tmp_path / "driver").mkdir()
    (tmp_path / "driver/libcuda.so.1").write_bytes(small_stack.driver(75))

    def run(*options, command=("org/model",), gpu=True):
        if gpu:
            options = (*options, f"--volume={tmp_path}/driver:/usr/local/nvidia/lib64:ro")
        done = docker(
            "run", "--rm", "--network=none", *options, buildable.image, *command, check=False
        )
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return run


def test_a_mounted_model_cache_is_used_or_the_line_to_change_is_named(start, tmp_path):
    home = tmp_path / "cache-of-1000/huggingface"
    weights = home / "hub/models--org--model/snapshots/abc/model.safetensors"
    weights.parent.mkdir(parents=True)
    weights.touch()
    for path in (home.parent, *home.parent.rglob("*")):
        os.chown(path, 1000, 1000)
    mount = f"--volume={home}:{MOUNT}"
    variables = start(mount)["env"]
    assert (variables["HF_HUB_CACHE"], variables["HF_HUB_OFFLINE"]) == (f"{MOUNT}/hub", "1")
    other = ["--model", "org/other"]
    assert 'with `user: "1000"` in Compose' in start(mount, command=other)
    variables = start(mount, "--user=1000", command=other)["env"]
    assert (variables["HF_HUB_CACHE"], variables.get("HF_HUB_OFFLINE")) == (f"{MOUNT}/hub", None)
    assert "HF_HUB_CACHE" not in start(mount, "--env=HF_HOME=/cache/x", command=other)["env"]
    weights.chmod(0o600)
    assert "runAsUser: 1000" in start(mount)
    home.parent.chmod(0o700)  # as ~/.cache often is
    assert "cannot look into /root/.cache" in start(f"--volume={home.parent}:/root/.cache")


def test_a_command_does_not_go_round_the_entrypoint(start, tmp_path):
    shell = {"command": ["-c", "vllm serve org/model --port 1"]}
    steered = ["serve", "org/model", "--port", "1", "--attention-backend=TRITON_ATTN"]
    assert start("--entrypoint=/bin/sh", **shell)["arguments"] == steered
    assert "needs a GPU" in start("--entrypoint=/bin/sh", **shell, gpu=False)
    module = ["-u", "-m", "vllm.entrypoints.openai.api_server", "--model", "a"]
    assert "needs a GPU" in start("--entrypoint=python3", command=module, gpu=False)
    assert start("--entrypoint=vllm", command=["bench"], gpu=False)["arguments"] == ["bench"]
    (tmp_path / "used/.triton").mkdir(parents=True)
    (tmp_path / "used").chmod(0o777)
    assert start(f"--volume={tmp_path}/used:/cache")["env"]["HOME"] == "/cache/home-10001"


@pytest.mark.slow
def test_pip_installs_and_upgrades_in_a_derived_image(start, buildable, docker, tmp_path):
    script = {
        "tool.py": "def main(): print('ran')",
        "{info}/entry_points.txt": "[console_scripts]\ntool = tool:main",
    }
    make_wheel(tmp_path / "derived", "tool", "1", script, requires=["torch==2.0"])
    make_wheel(tmp_path / "derived", "xformers", "9")
    (tmp_path / "derived/Dockerfile").write_text(
        f"""FROM {buildable.image}
COPY *.whl /wheels/
RUN pip install --no-index -f /wheels tool && python3 -m pip install --no-index -f /wheels -U xformers
RUN tool && python3 -c "import tool, torch, xformers; assert xformers.__version__ == '9'"
"""
    )
    docker("build", "--network=none", "--output=type=cacheonly", tmp_path / "derived")
    assert (
        docker(
            "run", "--rm", "--network=none", "--entrypoint=pip", buildable.image, "--version"
        ).stdout[:4]
        == "pip "
    )


def test_the_standard_library_gets_bytecode_that_python_takes(tmp_path):
    for name in ("shipped.py", "test/never_imported.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
    code = "import prepare_python as p, sys; p.LIBRARY = p.Path(sys.argv[1]); p.compile_library()"
    scripts = resources.files("smokehouse") / "image/scripts"
    subprocess.run([sys.executable, "-B", "-c", code, tmp_path], cwd=scripts, check=True)
    (compiled,) = tmp_path.rglob("*.pyc")
    os.utime(tmp_path / "shipped.py", (0, 0))  # A layer has other times than the build had.
    command = [sys.executable, "-B", "-v", "-c", "import shipped"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert f"code object from '{compiled}'" in said
