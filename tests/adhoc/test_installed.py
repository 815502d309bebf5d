"""`check --env` and `check --image`, on the small stacks."""

import json

import pytest

from smokehouse.facts.installed import state_of
from smokehouse.oci.engine import CONTAINER_LABEL

from fixtures import gpu_stack, small_stack
from fixtures.serving import findings_of, install, plugin_wheel, run_of


def errors_of(run):
    return {(f["rule"], f["package"]) for f in run.json["findings"] if f["severity"] == "error"}


def test_an_environment_is_judged_by_the_files_that_are_really_there(compiler, project, tmp_path):
    env = install(tmp_path / "env", *small_stack.sound_wheels(tmp_path / "sound"))

    def check():
        return project.run("check", f"--env={env}", "--target=a100", "--backend=xformers", "--json")

    assert check().code == 0
    (tmp_path / "start.sh").write_text("pip install ray==2.9\nvllm serve org/model\n")
    run = project.run("check", f"--env={env}", "--target=a100", "--from", tmp_path / "start.sh")
    assert "its pins of ray" in " ".join(run.out.split())
    (library,) = env.glob("lib/*/site-packages/xformers/_C.so")
    library.write_bytes(small_stack.extension(None, "xformers::attend", torch=3))
    assert errors_of(check()) == {("symbol", "xformers")}
    next(env.glob("lib/*/site-packages/vllm-*/RECORD")).unlink()
    assert "no list of its files" in findings_of(check(), "unread")[0]["message"]
    (next(env.glob("lib/*/site-packages/vllm-*")) / "top_level.txt").write_text("vllm\n")
    assert (findings_of(check(), "unread"), errors_of(check())) == ([], {("symbol", "xformers")})


def test_a_plugin_that_cannot_load_is_an_error_though_nobody_named_it(compiler, project, tmp_path):
    plugin = plugin_wheel(tmp_path, "from vllm import Gone\ndef register(): pass")
    env = install(tmp_path / "env", *small_stack.sound_wheels(tmp_path / "sound"), plugin)
    run = project.run("check", f"--env={env}", "--target=a100", "--json")
    assert (run.code, {rule for rule, _ in errors_of(run)}) == (1, {"python-api"})


@pytest.mark.slow
def test_a_run_leaves_an_environment_as_it_was_and_sees_an_editable_plugin_change(
    real_wheels, cuda_runtime, project, tmp_path
):
    stack = (*real_wheels, cuda_runtime, *gpu_stack.wheels(tmp_path / "gpu"))
    env = install(tmp_path / "env", *stack, plugin_wheel(tmp_path, "def register(): pass"))
    (packages,), checkout = env.glob("lib/*/site-packages"), tmp_path / "checkout"
    checkout.mkdir()
    (packages / "plugin").rename(checkout / "plugin")
    (packages / "plugin.pth").write_text(str(checkout))
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    (packages / "plugin-1.dist-info/direct_url.json").write_text(json.dumps(origin))

    def outcome():
        run = project.run("check", f"--env={env}", "--target=t4", "--run", "--json")
        return run.code, run_of(run)["outcome"]

    before = (state_of([env]), sorted(env.rglob("*")))
    assert outcome() == (0, "pass")
    assert (state_of([env]), sorted(env.rglob("*"))) == before
    (checkout / "plugin/__init__.py").write_text("def register(): raise KeyError")
    assert outcome() == (1, "fail")


def test_a_folder_that_is_no_environment_is_bad_input(project, tmp_path):
    assert project.run("check", f"--env={tmp_path}", "--target=t4").code == 2


@pytest.mark.long
@pytest.mark.slow
def test_an_image_is_audited_and_run_and_what_its_system_lacks_is_a_finding(
    engine, docker, installer, index, shared_layers, launchable, publish, tmp_path
):
    index.add(installer)
    publish("triton", "3.0")
    publish("setuptools", "80")
    waiver = {
        "rule": "layout",
        "package": "triton",
        "reason": "It is empty.",
        "until": "2999-01-01",
    }
    project = launchable(python="3.11", packages=["triton"], waive=[waiver])
    project.ok("build")

    def check(steps, *arguments):
        """The entrypoint is not ours, as in anybody's image."""
        text = f'FROM {project.image}\nUSER root\n{steps}\nUSER 10001\nENTRYPOINT ["vllm", "serve"]'
        (tmp_path / "Dockerfile").write_text(text)
        docker("build", "--network=none", f"--tag={project.image}-theirs", tmp_path)
        run = project.run(
            "check", f"--image={project.image}-theirs", "--target=a100", *arguments, "--json"
        )
        image = engine.image_id(f"{project.image}-theirs")
        filters = (f"--filter=label={CONTAINER_LABEL}", f"--filter=ancestor={image}")
        assert docker("ps", "--all", "--quiet", *filters).stdout == ""
        docker("rmi", f"{project.image}-theirs")
        return run

    sound = check("", "--run")
    assert (errors_of(sound), run_of(sound)["outcome"]) == (set(), "pass")
    broken = check("RUN find / -xdev -name Python.h -delete && rm /opt/venv/lib/*/*/torch/lib/*.so")
    assert ("library", "vllm") in errors_of(broken)
    assert any("has no Python.h" in f["message"] for f in findings_of(broken, "toolchain"))
