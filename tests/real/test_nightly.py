"""The nightly workflow on shipped stacks, against a registry that asks for a password."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import requests
import yaml

from smokehouse.cli.main import main
from smokehouse.portable import machine
from smokehouse.tools import program

from fixtures.actions import Rehearsal
from fixtures.registry import PASSWORD, USER
from fixtures.shipped import ROOT
from fixtures.token_registry import LOGIN


@pytest.fixture
def night(engine, guarded_registry, tmp_path, monkeypatch):
    """Runs a night on one stack with some keys added. Gives the gate's log and the stack's tags."""
    monkeypatch.delenv("SMOKEHOUSE_REGISTRY")
    checkout = tmp_path / "checkout"
    for folder in (".github", "images"):
        shutil.copytree(ROOT / folder, checkout / folder)
    secrets = {"REGISTRY_USERNAME": USER, "REGISTRY_PASSWORD": PASSWORD}
    rehearsal = Rehearsal(checkout, tmp_path / "github", secrets, online=["ours"])

    def run(stack, sign=None, **keys):
        matrix = yaml.safe_load((ROOT / "matrix.yaml").read_text())
        matrix["registry"] = f"{guarded_registry.host}/shipped"
        if sign:
            matrix["sign"] = {"key": str(sign)}
            names = ("SMOKEHOUSE_SIGNING_KEY", "COSIGN_PASSWORD")
            rehearsal.secrets |= {name: os.environ[name] for name in names}
        matrix["stacks"] = {stack: matrix["stacks"][stack] | keys}
        (checkout / "matrix.yaml").write_text(yaml.safe_dump(matrix, sort_keys=False))
        subprocess.run([sys.executable, "-m", "smokehouse", "render"], cwd=checkout, check=True)
        rehearsal.run("plan", "build", "smoke", "gate")
        print(*(f"--- {job}\n{log}" for job, log in rehearsal.logs.items()), sep="\n")
        assert rehearsal.failed <= {"gate"}
        address = f"http://{guarded_registry.host}/v2/shipped/tags/list"
        return rehearsal.logs["gate"], requests.get(address, auth=(USER, PASSWORD)).json()["tags"]

    return run


@pytest.mark.parametrize("stack", ["vllm0.30-cpu"])
def test_released_on_this_cpus_forward_evidence(night, stack):
    here = machine.cpu_target()
    (lacking,) = {"cpu-avx2", "cpu-avx512"} - {here}
    gate, tags = night(stack, runners={here: "ours"}, require={lacking: "import"})
    assert stack in tags
    assert f"{lacking}: the matrix requires only import" in gate
    assert f"{here}: the matrix requires only" not in gate


@pytest.mark.parametrize("stack", ["vllm0.35-cu130"])
def test_refused_without_a_gpu_until_the_matrix_requires_only_launch(night, stack):
    gate, tags = night(stack, targets=["sm75"], backends={})
    assert stack not in tags
    assert "needs a GPU of sm75" in gate

    gate, tags = night(stack, targets=["sm75"], backends={}, require="launch")
    assert stack in tags
    assert "the matrix requires only launch" in gate


@pytest.mark.parametrize("stack", ["vllm0.35-cu130"])
def test_a_signed_release_is_accepted_by_verify(
    night, stack, guarded_registry, tmp_path, monkeypatch
):
    monkeypatch.setenv("COSIGN_PASSWORD", "a-password-7")
    subprocess.run([program("cosign"), "generate-key-pair"], cwd=tmp_path, check=True)
    monkeypatch.setenv("SMOKEHOUSE_SIGNING_KEY", str(tmp_path / "cosign.key"))
    key = tmp_path / "cosign.pub"
    assert stack in night(stack, sign=key, targets=["a100"], backends={}, require="launch")[1]
    (tmp_path / "config.json").write_text(
        json.dumps({"auths": {guarded_registry.host: {"auth": LOGIN}}})
    )
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert main(["verify", f"{guarded_registry.host}/shipped:{stack}", f"--key={key}"]) == 0
