"""A new repository's first night, an old one's update, and the doctor."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import requests
import yaml

from smokehouse.files import write_text
from smokehouse.matrix.enterprise import for_enterprise_server
from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.starter import outdated_workflows, starter_text
from smokehouse.nightly import github, runner

from fixtures.actions import Rehearsal

RELEASED = Path(__file__).with_name("released")


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--enterprise-server",)], ids=["github.com", "server"])
def test_a_fresh_init_ends_its_first_night_with_a_candidate(
    engine, installer, servable, index, shared_layers, tmp_path, monkeypatch, options
):
    """Nothing is locked, and there is no secret and no runner. The pins are the small stack's."""
    index.add(installer)
    servable.ok("init", *options)
    matrix = yaml.safe_load((servable.folder / "matrix.yaml").read_text())
    (stack,) = matrix["stacks"].values()
    own = {"vllm": "1.0", "targets": ["t4"], "backends": {}, "env": {"SMOKEHOUSE_FALLBACK": "off"}}
    matrix["stacks"] = {servable.name: stack | own}
    (servable.folder / "matrix.yaml").write_text(yaml.safe_dump(matrix))
    host, _, name = f"{os.environ['SMOKEHOUSE_REGISTRY']}/{os.urandom(4).hex()}".partition("/")
    monkeypatch.delenv("SMOKEHOUSE_REGISTRY")

    night = Rehearsal(servable.folder, tmp_path / "github", {}, layers=shared_layers)
    night.variables = {"SMOKEHOUSE_REGISTRY": f"{host}/{name}"}
    night.is_enterprise_server = bool(options)
    night.run("plan", "build", "smoke", "gate")
    assert night.failed == set(), night.logs
    tags = requests.get(f"http://{host}/v2/{name}/tags/list").json()["tags"]
    assert [tag for tag in tags if not tag.startswith(("staging-", "compiled-"))] == [
        f"{servable.name}-candidate"
    ]
    assert len(tags) == 3
    assert "✓✓✓✓○ to launch" in night.logs["gate"]


@pytest.fixture
def in_a_job(project, monkeypatch):
    monkeypatch.delenv("SMOKEHOUSE_REGISTRY", raising=False)
    variables = {"ACTIONS": "true", "SERVER_URL": "https://github.com", "REPOSITORY": "Team/Images"}
    for name, value in (variables | {"ACTOR": "someone", "TOKEN": "its-token"}).items():
        monkeypatch.setenv(f"GITHUB_{name}", value)


def test_the_default_registry_is_the_repository_s_own_and_alone_gets_the_token(project, in_a_job):
    project.write()
    host, _, name = read_matrix(project.folder / "matrix.yaml").repository().partition("/")
    assert (name, runner.login_for(host)) == ("team/images", ("someone", "its-token"))
    assert runner.login_for("registry.example.com") == (None, None)


def test_amazon_s_password_is_got_for_the_job_s_identity(in_a_job, tmp_path, monkeypatch):
    (tmp_path / "aws").write_text('#!/bin/sh\necho "$3 $(cat "$AWS_WEB_IDENTITY_TOKEN_FILE")"')
    (tmp_path / "aws").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path))
    monkeypatch.setenv("AWS_ROLE_ARN", "a-role")
    monkeypatch.setattr(github, "identity_token", "for {}".format)
    login = runner.login_for("123456789012.dkr.ecr.eu-west-1.amazonaws.com")
    assert login == ("AWS", "--region=eu-west-1 for sts.amazonaws.com")
    assert not (tmp_path / "aws-token").exists()


def test_this_repository_plans_its_night_and_names_the_setting_that_it_lacks(
    project, in_a_job, request, monkeypatch
):
    monkeypatch.delenv("UV_DEFAULT_INDEX")  # Planning reaches no index.
    shutil.copy(request.config.rootpath / "matrix.yaml", project.folder)
    (project.folder / "images").symlink_to(request.config.rootpath / "images")
    run = project.ok("nightly", "plan")
    assert "::notice::vllm0.30-cpu is skipped: the default index has no torch" in run.out
    assert ("PIP_FIND_LINKS" in run.out, run.out.count("\nbuild ")) == (True, 4)
    monkeypatch.setenv("PIP_FIND_LINKS", str(project.folder))
    assert project.ok("nightly", "plan").out.count("\nbuild ") == 5


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASED.iterdir()))
def test_one_command_updates_a_release_s_workflows_and_loses_no_edit(project, release):
    project.ok("init")
    fresh = {path: path.read_text("latin-1") for path in (project.folder / ".github").rglob("*.*")}
    for path in fresh:
        path.unlink()
        if (RELEASED / release / path.name).exists():
            path.write_text((RELEASED / release / path.name).read_text(), newline="\r\n")
    edited = project.folder / ".github/workflows/smokehouse.yml"
    edited.write_text(edited.read_text() + "# ours\n")
    assert "smokehouse.yml.old" in project.ok("init", "--update").err
    assert edited.with_name("smokehouse.yml.old").read_text().endswith("# ours\n")
    assert {path: path.read_text("latin-1") for path in fresh} == fresh
    assert len(list(project.folder.rglob("*.old"))) == 1
    assert project.ok("init", "--update", "--json").json["files"] == []


def test_workflows_for_an_enterprise_server_stay_so_through_an_update(project):
    project.ok("init")
    folder = project.folder / ".github/workflows"
    (folder / "overdue.yml").write_text("# ours\n")
    assert "overdue.yml is removed" in project.ok("init", "--update", "--enterprise-server").err
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["nightly.yml", "overdue.yml.old", "smokehouse.yml"]
    nightly = (folder / "nightly.yml").read_text()
    (folder / "nightly.yml").write_text(nightly, encoding="utf-8-sig", newline="\r\n")
    assert project.ok("init", "--update", "--json").json["files"] == []
    assert not outdated_workflows(project.folder)
    assert not re.search("judge|overdue|pattern:|merge-multiple|run-id", nightly)
    assert set(re.findall(r"-artifact@\w+ # (v\d+)", nightly)) == {"v3"}


@pytest.mark.parametrize("is_enterprise", [False, True])
def test_the_gate_gets_the_results_of_every_job(tmp_path, is_enterprise):
    """Each job writes a file, in place of its own work."""
    text = starter_text("nightly.yml")
    text = for_enterprise_server(text) if is_enterprise else text
    jobs = json.dumps([{"number": n, "title": n, "runner": ["ubuntu-latest"]} for n in (0, 1)])
    steps = {
        "plan": f"printf '%s=%s\\n' build '{jobs}' smoke '{jobs}' >$GITHUB_OUTPUT",
        "build": "mkdir -p results/a; touch results/a/build-$JOB",
        "smoke": "ls results/a/build-0 results/a/build-1; touch results/a/smoke-$JOB",
        "carry": "echo results/*/*",
    }

    def stand_in(found):
        return f"run: {json.dumps(steps.get(found[1], 'true'))}"

    text = re.sub(r"run: smokehouse \w+ (\S+).*", stand_in, text)
    write_text(tmp_path / "checkout/.github/workflows/nightly.yml", text)
    night = Rehearsal(tmp_path / "checkout", tmp_path / "github", {})
    night.is_enterprise_server = is_enterprise
    night.run("plan", "build", "smoke", "gate")
    files = [f"results/a/{job}-{number}" for job in ("build", "smoke") for number in (0, 1)]
    assert (night.failed, night.logs["gate"].split()) == (set(), files)


def test_the_doctor_names_each_lack_with_its_fix(
    buildable, guarded_registry, log_in, monkeypatch, tmp_path
):
    def states():
        run = buildable.run("doctor", "--json")
        assert all(check["fix"] for check in run.json["checks"] if check["state"] != "fine")
        by_state = {}
        for check in run.json["checks"]:
            by_state.setdefault(check["state"], set()).add(check["subject"])
        return run.code, by_state.get("lacking"), by_state["limited"] - {"gpu"}

    monkeypatch.setenv("SMOKEHOUSE_REGISTRY", f"{guarded_registry.host}/doctor")
    log_in(guarded_registry.host)
    assert states() == (0, None, {"signing", "runners", "workflows"})
    buildable.ok("init", "--update")
    buildable.locked(python="3.11", require="launch")
    assert states() == (0, None, {"signing"})
    log_in("elsewhere")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    buildable.write(python="3.11", require="launch", packages=["xformers"])
    assert states() == (3, {"engine", "locks", "registry"}, {"signing", "disk"})
