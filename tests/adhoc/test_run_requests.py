"""What a run sends and loads beyond plain requests, on the small CUDA stack."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import smokehouse
from smokehouse.adhoc.run import card_run
from smokehouse.engines.vllm.requests import read_requests
from smokehouse.errors import BadInput
from smokehouse.models import as_shipped, launched_files
from smokehouse.portable.model_files import checksum_of_launched, header_of

from fixtures.own_models import write_checkpoint
from fixtures.project import HOST_PYTHON
from fixtures.serving import PINS, check, config, findings_of, log_of, run_of, write_model

LARGE = {"w": [2**30]}


def test_python_runs_a_model_with_its_requests_variables_and_headers(servable, tmp_path):
    weights = write_model(tmp_path / "model") / "model.safetensors"
    write_checkpoint(weights, LARGE)
    (tmp_path / "requests.jsonl").write_text('{"prompt": "mine", "max_tokens": 9000}')
    report = smokehouse.check(
        "vllm==1.0",
        python=HOST_PYTHON,
        target="t4",
        model=weights.parent,
        serve_args=["--max-num-seqs", 2],
        requests=tmp_path / "requests.jsonl",
        variables={"MINE": "my own value", "MY_TOKEN": "hunter2"},
    )
    run = report.cells[0].run
    assert (report.verdict, run.numbers["outcome"]) == ("clear", "unchecked")
    assert run.numbers["reason"] == "the stack has no Transformers to judge them"
    assert (
        "a burst of 8 requests, of which clients dropped 2, and its queue drained" in run.remarks[0]
    )
    log = Path(run.log).read_text()
    assert f"weights: model.safetensors {len(header_of(weights))} as auto" in log
    assert ("my own value" in log, "hunter2" in log) == (True, False)
    assert [f'"mine", "max_tokens": {count}' in log for count in (9000, 16)] == [True, True]


@pytest.mark.slow
def test_a_request_that_is_refused_is_named_by_its_line(servable, tmp_path):
    (tmp_path / "r").write_text(
        '{"prompt": "a", "max_tokens": 1}\n\n{"prompt": "a", "temperature": -1}'
    )
    run = check(servable, f"--requests={tmp_path / 'r'}")
    assert (run.code, "the request on line 3 with 400" in findings_of(run)[0]["message"]) == (
        1,
        True,
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [("stalls", "hung while waiting for 1 of 8 requests"), ("leaks", "1 requests stay running")],
)
def test_a_queue_that_does_not_drain_is_broken(servable, monkeypatch, fault, words):
    plan_for_serving = card_run.plan_for_serving

    def impatient(*arguments):
        plan = plan_for_serving(*arguments)
        return replace(plan, probes=tuple(replace(each, deadline=24) for each in plan.probes))

    monkeypatch.setattr(card_run, "plan_for_serving", impatient)
    run = check(servable, f"--serve-args=--max-num-seqs 2 --fault {fault}")
    assert (run.code, words in findings_of(run)[0]["message"]) == (1, True)


@pytest.mark.slow
def test_a_server_that_outlives_its_engine_is_not_waited_for(servable):
    run = check(servable, "--serve-args=--fault calls-wrongly lingers", "--no-fixes")
    message = findings_of(run)[0]["message"]
    assert (run.code, "engine died as it started. It raised RuntimeError: _C" in message) == (
        1,
        True,
    )
    assert "sm75: launch-model, waiting for the server to start" in run.err


@pytest.mark.slow
def test_a_draft_model_comes_from_the_hub(servable, hub):
    hub.models["org/draft"] = {"config.json": config().encode()}
    given = """--serve-args=--speculative-config '{"model": "org/draft"}'"""
    run = servable.run_as_child("check", *PINS, "--target=t4", given, "--json")
    assert (run.code, "draft: config.json" in log_of(run)) == (0, True)


@pytest.mark.slow
def test_the_newest_release_that_passes_is_found_by_runs(servable, publish):
    point = {"{info}/entry_points.txt": "[vllm.general_plugins]\nours = plugin:register\n"}
    for version, day, body in (
        ("1", "2020-01-01", "0"),
        ("2", "2026-01-01", "0"),
        ("3", "2026-01-02", "1 / 0"),
    ):
        files = {"plugin/__init__.py": f"def register(): {body}", **point}
        publish("plugin", version, files=files, day=day)
    run = check(servable, "plugin==3", "--run")
    assert findings_of(run)[0]["fix"] == "pin plugin==2. That was run, and passed."
    tried = [(fix["command"], fix["outcome"]) for fix in run_of(run)["fixes"]]
    assert tried == [("pip install plugin==1", "pass"), ("pip install plugin==2", "pass")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requests_are_read_however_they_were_saved(tmp_path, encoding):
    lines = [{"messages": ["\u2028"]}, {"method": "post", "url": "/score", "body": {"a": 1}}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "r").write_bytes(text.encode(encoding))
    read = [(each.line, each.path, json.loads(each.body)) for each in read_requests(tmp_path / "r")]
    assert read == [(1, "/v1/chat/completions", lines[0]), (3, "/score", {"a": 1})]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "0 requests"),
        ('{"prompt": "a"}\n{\n"prompt": "a"}', "r:2"),
        ("[]", "no JSON object"),
        ('{"text": "a"}', "none of messages"),
        ('{"url": "http://elsewhere/v1", "body": {}}', "is no path"),
        ('{"url": "/a\\r\\nHost: b", "body": {}}', "is no path"),
        ('{"prompt": 1}\n' * 1001, "1,001 requests"),
    ],
    ids=range(7),
)
def test_a_file_of_requests_that_is_wrong_says_where(project, tmp_path, text, words):
    (tmp_path / "r").write_text(text)
    run = check(project, f"--requests={tmp_path / 'r'}")
    assert (run.code, words in run.err) == (2, True)


def test_large_weights_are_known_by_their_headers_and_must_be_whole(tmp_path):
    weights = write_model(tmp_path / "model") / "model.safetensors"
    sums = []
    for shapes in (LARGE, {"renamed": LARGE["w"]}):
        write_checkpoint(weights, shapes)
        files = launched_files(weights.parent)
        sums += [checksum_of_launched(files), checksum_of_launched(as_shipped(files))]
    assert sums[0] == sums[1] != sums[2] == sums[3]
    with weights.open("r+b") as file:
        file.truncate(2**31 - 5)
    with pytest.raises(BadInput, match="its header says"):
        as_shipped(launched_files(weights.parent))
