"""Manifests for what was released. tests/real has a real API server admit them."""

import pytest
import yaml

from smokehouse.portable import machine

from fixtures.compose import composed


@pytest.fixture
def released(guarded_gate):
    gate = guarded_gate
    (gate.project.folder / "chat").mkdir()
    models = {
        "chat": {
            "path": "chat/config.json",
            "args": ["-tp", 2, "--chat-template", "$(X)"],
            "gpus": 2,
        }
    }
    (gate.project.folder / "chat/config.json").write_text("{}")
    gate.build(models=models, require="import")
    return gate


def deployed(gate, *more):
    return list(yaml.safe_load_all(gate.project.ok("deploy", "small", "chat", "a100", *more).out))


def test_a_deployment_has_the_live_digest_and_the_arguments_that_were_proven(released, monkeypatch):
    gate = released
    monkeypatch.setattr("smokehouse.release.models.CurrentModel.objection", lambda *_: None)
    assert gate.project.run("deploy", "small", "chat", "a100").code == 3
    gate.prove("sm80")
    gate.prove("sm75", outcomes={"model-chat": "not-run", "launch-model-chat": "not-run"})
    assert gate.release()[0] == 0
    assert "is not proven on sm75" in gate.project.run("deploy", "small", "chat", "t4").err
    assert "did you mean `chat`" in gate.project.run("deploy", "small", "chta", "a100").err

    gate.project.write(models={"chat": {"path": "chat", "args": ["--never-tried"]}})
    deployment, service = deployed(gate)
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    arguments = ["/models/chat", "-tp", "2", "--chat-template", "$$(X)", "--served-model-name=chat"]
    assert (container["image"].partition("@")[2], container["args"]) == (gate.digest, arguments)
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "2"}}
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    (compose,) = deployed(gate, "--format=compose")
    server = compose["services"]["chat-sm80"]
    assert (server["command"], server["volumes"][1]["source"]) == (
        arguments,
        str(gate.project.folder / "chat"),
    )


@pytest.mark.long
@pytest.mark.slow
def test_compose_serves_a_released_cpu_image(engine, shared_layers, on_cpu, tmp_path):
    (on_cpu.folder / "chat").mkdir()
    (on_cpu.folder / "chat/says.txt").write_text("Paris")
    on_cpu.lock_cpu(targets=[machine.cpu_target()], models={"chat": {"path": "chat"}})
    for command in (["build", "--push"], ["smoke"], ["release"]):
        on_cpu.ok(*command)
    run = on_cpu.ok("deploy", on_cpu.name, "chat", machine.cpu_target(), "--format=compose")
    with composed(tmp_path, yaml.safe_load(run.out)) as (compose, complete):
        compose("up", "--wait", "--wait-timeout=120")  # until its own check says that it is healthy
        assert "Paris" in complete(model="chat", prompt="The capital of France is")
