"""The launch rung, on a small stack with real kernels. The real vLLM is in tests/real."""

import json
import multiprocessing
import os
import re
import shutil
import signal

import pytest

from smokehouse.files import cache_folder
from smokehouse.models import launched_files
from smokehouse.portable.model_files import checksum_of_launched
from smokehouse.run.watch import Watch

from fixtures.serving import config, write_model

GEMMA = "launch-gemma2-default-float32"


def in_venv(project, *arguments):
    return project.run("smoke", "sm75", "--runner=venv", "--json", *arguments)


def logs_of(project, target):
    newest = max(project.results.glob(f"{target}-*"), key=lambda path: path.stat().st_mtime_ns)
    return {check["name"]: check.get("log") for check in json.loads(newest.read_text())["checks"]}


def test_a_sound_stack_passes_and_says_what_ran(launchable):
    project = launchable()
    run = in_venv(project, "--require=launch")
    (cell,) = run.json["cells"]
    assert (run.code, cell["rungs"]["launch"], cell["rungs"]["forward"]) == (0, "pass", "not-run")
    assert cell["virtual_card"] == {
        "name": "Tesla T4",
        "driver": "580.65.06",
        "cuda": "13.0",
        "library": None,
    }
    launched = [c for c in cell["checks"] if c["rung"] == "launch"]
    assert [(c["name"], c["launches"], c["backend"]) for c in launched] == [
        ("launch-card", 0, None),
        ("launch-kernel-flashinfer", 2, None),
        ("launch-llama-default-float16", 1, "flashinfer"),
        (GEMMA, 1, "flashinfer"),
        ("launch-serving", 1, "flashinfer"),
    ]
    assert all("agrees with the float64 reference to" in c["detail"] for c in launched[1:])
    assert run.check(GEMMA)["numbers"] == {
        "outcome": "right",
        "error": pytest.approx(0, abs=1e-9),
        "allowed": 0.05,
        "reason": None,
        "executed": [],
        "by_reference": ["flashinfer::attend"],
        "only_launched": [],
    }
    assert run.check(GEMMA)["kernels"] == ["attend"]
    assert "1 from flashinfer-python" in run.check(GEMMA)["detail"]
    logs = logs_of(project, "sm75")
    assert "as UID 54321, with ['lo']" in logs["launch-serving"]
    # One process imported the engine for both models.
    importers = re.findall(r"imported by \d+", logs[GEMMA] + logs["launch-llama-default-float16"])
    assert (len(importers), len(set(importers))) == (2, 1)
    assert run.err.count(", importing the stack\n") == 1


@pytest.mark.slow
def test_a_refusal_names_the_kernel_its_wheel_and_a_fix(launchable, only_probes):
    only_probes("selector", "launch-*")
    run = in_venv(launchable(architectures=(80,)))
    assert (run.code, len(run.failures(rung="launch"))) == (1, 4)
    check = run.check("launch-serving")
    assert check["detail"].startswith(
        "the card refuses the kernel attend of flashinfer/kernels.so, from flashinfer-python, with "
        '"no kernel image is available for execution on the device": it has code for sm80, and the '
        "card is sm75."
    )
    assert "RuntimeError: CUDA error: no kernel image" in check["detail"]
    assert check["fix"].startswith("pin a build of flashinfer-python that has code for sm75")


@pytest.mark.parametrize(
    ("faults", "outcome", "words", "of_the_server"),
    [
        ("too-much-shared-memory no-metrics", "fail", "takes 100000 bytes of shared memory, and the card gives a block 65536", "AttributeError: 'ThreadingHTTPServer' object has no attribute 'router'"),
        ("ignores-a-refusal stream-breaks", "fail", "The stack did not notice", "a streamed chat breaks off"),
        ("managed-memory ignores-schema", "not-run", "does not implement cudaMallocManaged, which flashinfer/kernels.so", "it says 'seven'"),
        ("crashes-on-a-type miscounts", "fail", "operation not supported in gemma_rms_norm<float>", "num_output_placeholders"),
        ("breaks-early", "fail", "failed (vllm/entrypoints/llm.py:4)", "exited with status 1"),
    ],
)  # fmt: skip
def test_each_fault_has_its_outcome(launchable, only_probes, faults, outcome, words, of_the_server):
    only_probes("selector", "launch-card", "launch-kernel-*", GEMMA, "launch-serving")
    run = in_venv(launchable(faults))
    assert (run.check(GEMMA)["outcome"], run.check("launch-serving")["outcome"]) == (
        outcome,
        "fail",
    )
    assert words in run.check(GEMMA)["detail"]
    assert of_the_server in run.check("launch-serving")["detail"]
    assert run.check("launch-kernel-flashinfer")["outcome"] == "pass"


@pytest.mark.parametrize(
    ("faults", "outcome", "numbers", "words"),
    [
        ("wrong-numbers", "fail", "wrong", "is off by 1, where 0.05 is allowed"),
        ("lacks-a-reference", "not-run", "unchecked", "only launched attend"),
        ("lacks-a-reference wrong-numbers", "not-run", "unchecked", "only launched attend"),
    ],
)
def test_numbers_are_right_or_wrong_only_if_all_were_computed(
    launchable, only_probes, faults, outcome, numbers, words
):
    only_probes("launch-card", GEMMA)
    check = in_venv(launchable(faults)).check(GEMMA)
    assert (check["outcome"], check["numbers"]["outcome"], words in check["detail"]) == (
        outcome,
        numbers,
        True,
    )


def test_a_small_model_with_an_expectation_is_served_with_its_weights(launchable, only_probes):
    only_probes("launch-card", "launch-model-*")
    project = launchable()
    (write_model(project.folder / "own") / "model.safetensors").write_text(" Paris.")
    models = {name: {"path": "own", "expect": name.title()} for name in ("paris", "rome")}
    project.write(cuda="13.0", models=models, env={"SMOKEHOUSE_FALLBACK": "off"})
    run = in_venv(project)
    met, unmet = (run.check(f"launch-model-{name}") for name in models)
    assert (met["outcome"], unmet["outcome"], met["numbers"]["outcome"]) == (
        "pass",
        "fail",
        "unchecked",
    )
    assert met["model"]["contents"] == checksum_of_launched(launched_files(project.folder / "own"))


@pytest.mark.slow
def test_a_kernel_may_refuse_gemma_as_late_as_its_first_call(launchable, only_probes):
    only_probes("launch-card", GEMMA)
    check = in_venv(launchable("refuses-soft-capping")).check(GEMMA)
    assert (check["outcome"], "refuses soft-capping" in check["limit"]) == ("pass", True)


@pytest.mark.slow
def test_the_stacks_own_models_are_served_without_weights(launchable, hub):
    hub.models["org/big"] = {"config.json": config(20).encode()}
    project = launchable()
    write_model(project.folder / "own")
    models = {
        "own": {"path": "own/config.json", "args": ["--dtype", "float32"]},
        "big": {"hub": "org/big", "gpus": 2, "args": ["--tensor-parallel-size", 2]},
        "absent": {"path": "absent"},
        "too-big": {"hub": "org/big"},
    }
    versions = project.versions
    project.write(cuda="13.0", models=models, env={"SMOKEHOUSE_FALLBACK": "off"})
    assert "older than its models" in project.run("render").err
    assert project.run_as_child("lock").code == 0
    hub.commit = "b" * 40
    assert project.run_as_child("lock").code == 0
    assert (project.lock["models"], project.versions) == ({"org/big": "a" * 40}, versions)

    hub.commit = "a" * 40
    run = project.run_as_child("smoke", "sm75", "--runner=venv", "--json")
    checks = [run.check(f"launch-model-{name}") for name in models]
    assert [check["outcome"] for check in checks] == ["fail", "pass", "not-run", "not-run"]
    assert "shared memory" in checks[0]["detail"]
    assert "does not fit a Tesla T4. Name your own card" in checks[3]["detail"]
    assert checks[1]["model"]["path"] == f"org/big@{'a' * 40}"


def test_a_killed_smoke_goes_on_and_gives_the_result_of_a_whole_one(
    launchable, only_probes, monkeypatch
):
    only_probes("versions", "selector", "launch-card", "launch-kernel-*", GEMMA)
    project, has_ended = launchable(), Watch.has_ended

    def kill(watch, seen, outcome):
        has_ended(watch, seen, outcome)
        if seen.name == "launch-kernel-flashinfer":
            os.kill(os.getpid(), signal.SIGKILL)

    def smoke_until_killed():
        Watch.has_ended = kill
        monkeypatch.setattr(os, "cpu_count", lambda: 1)  # so that the checks end in their order
        in_venv(project)

    child = multiprocessing.get_context("fork").Process(target=smoke_until_killed)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    out_of_time = in_venv(project, "--minutes=0.00001").check("versions")
    assert (out_of_time["outcome"], out_of_time["unfinished"]) == ("not-run", True)
    assert "The time of the run was up." in out_of_time["detail"]
    resumed, whole = in_venv(project), in_venv(project)
    assert "interrupted run, in which 4 checks ended" in resumed.err
    assert re.findall(r"✓ sm75: (\S+),", resumed.err) == [GEMMA]
    assert len(re.findall("✓ sm75", whole.err)) == 5
    first, second = (
        [{**check, "seconds": 0} for check in run.json["cells"][0]["checks"]]
        for run in (resumed, whole)
    )
    assert first == second


def test_a_smoke_stops_at_the_rung_that_it_is_told_to(launchable, only_probes):
    only_probes("versions", "selector", "launch-*")
    project = launchable()
    run = in_venv(project, "--up-to=compile")
    assert (run.code, run.json["cells"][0]["rungs"]["compile"]) == (0, "pass")
    assert run.check("launch")["detail"] == "it was not asked for."
    assert in_venv(project, "--up-to=compile", "--require=launch").code == 2


@pytest.mark.long
def test_in_containers_each_target_has_its_card_and_keeps_what_it_compiled(
    engine, installer, index, shared_layers, launchable, monkeypatch
):
    monkeypatch.setenv(
        "SMOKEHOUSE_REGISTRY", f"{os.environ['SMOKEHOUSE_REGISTRY']}/{os.urandom(4).hex()}"
    )
    index.add(installer)
    project = launchable(python="3.11", targets=["t4", "A100-80GB"], driver={"a100": "595"})
    project.ok("build", "--push")
    run = project.ok("smoke", "--require=launch", "--push-caches", "--json")
    cards = [(c["virtual_card"]["name"], c["virtual_card"]["cuda"]) for c in run.json["cells"]]
    assert cards == [("Tesla T4", "13.0"), ("NVIDIA A100-SXM4-80GB", "13.2")]
    assert "cold\nas UID 54321, with ['lo']" in logs_of(project, "sm80")["launch-serving"]
    assert len(list(cache_folder().glob("compiled/*.tar"))) == 2

    shutil.rmtree(cache_folder() / "compiled")  # as on another machine
    project.ok("smoke", "sm80", "--up-to=launch", "--require=launch")
    assert "warm" in logs_of(project, "sm80")["launch-serving"]
    (row,) = project.ok("report", "--json").json["stacks"]
    assert [cell["proven"] for cell in row["cells"]] == ["launch", "launch"]
