"""The nightly as `init` writes it, against a real engine and a registry that asks for a password."""

import json
import os

import pytest
import requests
import yaml

from smokehouse.portable import machine

from fixtures import cpu_stack
from fixtures.actions import Rehearsal
from fixtures.project import BASE
from fixtures.registry import PASSWORD, USER

HERE = machine.cpu_target()
(ELSEWHERE,) = set(cpu_stack.TARGETS) - {HERE}


@pytest.mark.long
@pytest.mark.slow
def test_the_sound_stack_is_released_and_no_other(
    engine, shared_layers, on_cpu, guarded_registry, tmp_path, monkeypatch, publish
):
    monkeypatch.delenv("SMOKEHOUSE_REGISTRY")
    name = f"nightly/{os.urandom(4).hex()}"
    on_cpu.ok("init")
    no_library = cpu_stack.vllm_wheel(
        on_cpu.folder, {"vllm/_C_AVX2.abi3.so": None, "vllm/_C.abi3.so": None}
    )
    stacks = {
        "sound": {"require": {ELSEWHERE: "import"}, "packages": ["helper"]},
        "wrong": {"require": {ELSEWHERE: "import"}, "env": {"FAULTS": "drops-cap"}},
        "unaudited": {"vllm": no_library.name},
        "offline": {"runners": {HERE: ["self-hosted", "unplugged"]}},
    }
    defaults = {
        "python": "3.11",
        "env": {"OPENBLAS_NUM_THREADS": "1"},
        "base": BASE,
        "vllm": "1.0+cpu",
        "targets": cpu_stack.TARGETS,
        "runners": {HERE: "ours"},
    }
    matrix = {
        "format": 1,
        "registry": f"{guarded_registry.host}/{name}",
        "defaults": defaults,
        "stacks": stacks,
    }
    (on_cpu.folder / "matrix.yaml").write_text(yaml.safe_dump(matrix, sort_keys=False))
    publish("helper", "1")
    on_cpu.ok("lock")

    def released():
        tags = requests.get(
            f"http://{guarded_registry.host}/v2/{name}/tags/list", auth=(USER, PASSWORD)
        ).json()["tags"]
        return set(tags) & stacks.keys()

    secrets = {"REGISTRY_USERNAME": USER, "REGISTRY_PASSWORD": PASSWORD}
    night = Rehearsal(on_cpu.folder, tmp_path / "github", secrets, ["ours"], shared_layers)
    night.run("plan", "build", "smoke", "gate")
    assert {job.split()[0] + job.partition(",")[2] for job in night.failed} == {
        "build",
        f"smoke wrong on {HERE}",
        f"smoke unaudited on {HERE}",
        f"smoke unaudited on {ELSEWHERE}",
    }
    assert "gate" not in night.logs  # It waits for the runner that is offline, at no cost.
    smoked, artifacts = night.logs, night.artifacts
    night.run(workflow="overdue")
    assert (night.cancelled, f"offline on {HERE}" in night.logs["overdue"]) == ([1], True)
    night.run(**night.dispatched[0])
    gate = night.logs["gate"]
    assert (released(), list(night.logs), night.failed) == ({"sound"}, ["plan", "gate"], {"gate"})
    assert f"{ELSEWHERE}: the matrix requires only import" in gate
    assert "gemma2-default-float32 failed on job" in gate
    assert "## Smokehouse" in gate
    assert (night.artifacts / "report-1/index.html").exists()
    kept = b"".join(path.read_bytes() for path in artifacts.rglob("*.*") if path.is_file())
    assert PASSWORD not in kept.decode() + json.dumps([smoked, night.logs])

    # The next night builds the same digest. Its failure must stand, though no smoke job sees it again.
    matrix["stacks"] = {
        "wrong": stacks["wrong"] | {"require": dict.fromkeys(cpu_stack.TARGETS, "audit")}
    }
    (on_cpu.folder / "matrix.yaml").write_text(yaml.safe_dump(matrix))
    night.run("plan", "build", "gate", "canary")
    assert (released(), "gemma2-default-float32 failed on job" in night.logs["gate"]) == (
        {"sound"},
        True,
    )
    assert "wrong as of today audits and imports" in night.logs["canary wrong"]
