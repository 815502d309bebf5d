"""Planning and reporting at scale, and the canary."""

import cProfile
import json
import shutil

import pytest
import yaml

from smokehouse.hardware.targets import TARGETS
from smokehouse.matrix.read import read_matrix
from smokehouse.matrix.starter import starter_text
from smokehouse.nightly.jobs import HOSTED, smoke_jobs
from smokehouse.nightly.runner import _keep_other_logins

from fixtures import small_stack
from fixtures.actions import Rehearsal
from fixtures.evidence import add_result
from fixtures.project import BASE, HOST_PYTHON
from fixtures.wheels import make_wheel

TEN = [target.name for target in TARGETS[2:12]]


def write_many(project, count):
    defaults = {"python": HOST_PYTHON, "base": BASE, "vllm": "1.0", "targets": TEN}
    defaults["runners"] = {target: ["self-hosted", f"gpu-{target}"] for target in TEN[:6]}
    matrix = {
        "format": 1,
        "registry": "registry.example.com/a",
        "defaults": defaults,
        "stacks": {f"s{n}": {} for n in range(count)},
    }
    (project.folder / "matrix.yaml").write_text(yaml.safe_dump(matrix))
    return read_matrix(project.folder / "matrix.yaml")


def test_a_thousand_cells_fit_256_jobs_each_on_its_own_runner(project):
    for count, smokes in ((2, 14), (100, 150)):
        matrix = write_many(project, count)
        plan = project.ok("nightly", "plan", "--json").json
        assert 2 + sum(len(plan[kind]) for kind in ("build", "smoke", "canary")) <= 256
        assert smokes - 7 < len(plan["smoke"]) <= smokes
        placed = [
            (s.name, t.name, job.runner)
            for job in smoke_jobs(matrix)
            for s, targets in job.work
            for t in targets
        ]
        wanted = [
            (s.name, t, ("self-hosted", f"gpu-{t}") if t in TEN[:6] else HOSTED["x86_64"])
            for s in matrix.stacks
            for t in TEN
        ]
        assert sorted(placed) == sorted(wanted)


def test_a_stack_s_targets_are_spread_over_jobs_by_the_models_that_they_serve(project):
    models = {name: {"hub": f"org/{name}", "targets": ["sm90"]} for name in "abc"}
    project.write(targets=["sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120"], models=models)
    titles = [job.title for job in smoke_jobs(read_matrix(project.folder / "matrix.yaml"))]
    assert titles == ["small on sm75, sm80, sm86, sm89", "small on sm90", "small on sm100, sm120"]


def test_only_a_night_that_waits_for_nothing_but_a_runner_is_overdue(project, tmp_path):
    project.ok("init")
    github = Rehearsal(project.folder, tmp_path / "github", {})
    ended = {"plan": "completed", "build a": "completed", "smoke 0, a": "completed"}
    github.runs = {
        11: ended,
        12: ended | {"smoke 1, a on sm90": "queued", "canary a": "in_progress"},
        13: ended | {"smoke 1, a on sm90": "queued", "smoke 2, b": "in_progress"},
    }
    github.run(workflow="overdue")
    assert (github.dispatched, github.cancelled) == ([{"judge": "12"}], [12])
    assert "::notice::No runner took smoke 1, a on sm90." in github.logs["overdue"]


def test_a_label_cannot_carry_an_expression(project):
    project.write(runners={"sm75": "${{ secrets.X }}"})
    assert "is not a runner's label" in project.run("nightly", "plan").err


@pytest.mark.slow
def test_work_grows_with_the_matrix_and_no_faster(small):
    """Counted in calls, which a busy machine does not change."""
    small.locked(targets=TEN)
    lock = small.lock

    def calls_for(count):
        shutil.rmtree(small.folder / "results", ignore_errors=True)
        for stack in write_many(small, count).stacks:
            stack.folder.mkdir(exist_ok=True)
            (stack.folder / "lock.json").write_text(json.dumps(lock | {"stack": stack.name}))
            for target in TEN:
                add_result(stack, target, "sha256:" + "0" * 64)
        counts = []
        for command in (
            ["list"],
            ["nightly", "plan"],
            ["report", "--html", small.folder / "r.html"],
        ):
            with cProfile.Profile() as profile:
                small.ok(*command)
            counts.append(sum(function.callcount for function in profile.getstats()))
        return counts

    calls_for(1)  # for the imports
    tiny, few, many = calls_for(1), calls_for(4), calls_for(24)
    for of_1, of_4, of_24 in zip(tiny, few, many, strict=True):
        assert (of_24 - of_1) / 23 < 1.1 * (of_4 - of_1) / 3


@pytest.mark.slow
def test_the_canary_tells_what_would_break_and_changes_nothing(
    small, publish, index, only_probes, tmp_path
):
    only_probes("server")
    server = {"vllm/entrypoints/openai/api_server.py": "from helper import old_name"}
    publish("helper", "1", files={"helper.py": "old_name = 1"})
    index.add(small_stack.vllm_wheel(tmp_path, server))
    small.locked(packages=["helper"])
    before = small.everything_written()
    assert small.ok("canary", "--only=today", "--json").json["forecasts"][0]["moved"] == []

    publish("helper", "2", day="2025-06-01", files={"helper.py": "new_name = 1"})
    index.add(make_wheel(tmp_path, "vllm", "2.0", requires=["torch==9"]), day="2025-06-01")
    run = small.run("canary", "--json")
    today, newest = run.json["forecasts"]
    assert (run.code, today["verdict"], today["moved"]) == (1, "broken", ["helper 1 → 2"])
    assert ("old_name" in today["causes"][0], today["line"]) == (True, 'packages: ["helper<2"]')
    assert (newest["verdict"], "torch" in newest["causes"][0]) == ("broken", True)
    assert small.everything_written() == before


def test_init_writes_the_workflows_that_this_repository_runs(project, request):
    project.ok("init")
    written = list((project.folder / ".github").rglob("*.yml"))
    assert len(written) == 4
    for path in written:
        assert (
            path.read_text()
            == (request.config.rootpath / path.relative_to(project.folder)).read_text()
        )


def test_only_the_steps_that_read_a_model_are_given_the_hub_s_token():
    jobs = yaml.safe_load(starter_text("nightly.yml"))["jobs"].values()
    steps = (step for job in jobs for step in job["steps"] if "HF_TOKEN" in step.get("env", ()))
    assert [step["run"].split()[2] for step in steps] == ["build", "smoke", "release", "canary"]


def test_a_job_s_login_keeps_the_runner_s_others_and_stays_out_of_its_store(tmp_path):
    usual = {"auths": {"bases.example.com": {}, "ours.example.com": {}}, "credsStore": "pass"}
    (tmp_path / "usual").write_text(json.dumps(usual))
    _keep_other_logins(tmp_path / "usual", tmp_path / "own", "ours.example.com")
    own = json.loads((tmp_path / "own").read_text())
    assert own == {"auths": usual["auths"], "credHelpers": {"bases.example.com": "pass"}}
