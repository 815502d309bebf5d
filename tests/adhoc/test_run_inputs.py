"""All that the user names reaches the server, and no secret comes back."""

import json
import shlex
import subprocess

import pytest

from fixtures.serving import PINS, check, config, findings_of, log_of, run_of, write_model


@pytest.mark.slow
def test_files_that_the_model_and_its_arguments_name_arrive_and_are_not_stale(
    servable, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = write_model(tmp_path / "model")
    pooling, adapter = model / "1_Pooling/config.json", tmp_path / "tuned/adapter_config.json"
    template = tmp_path / "t.j2"
    for path in (pooling, adapter, template):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'"first {path.name}"')
    (tmp_path / "serve.yaml").write_text(
        "\ufeffchat-template: ~/t.j2\r\napi_key: hunter2\r\ntensor-parallel-size: 2\r\n"
    )

    def read():
        given = "--serve-args=--config serve.yaml --lora-modules a=tuned"
        run = check(servable, f"--model={model}", given)
        assert (run.code, run_of(run)["gpus"]) == (0, 2)
        assert "hunter2" not in run.out + run.err + log_of(run)
        return sorted(line[6:] for line in log_of(run).splitlines() if line.startswith("read: "))

    for changed in (None, pooling, adapter, template):
        if changed:
            changed.write_text(f'"second {changed.name}"')
        assert read() == sorted(path.read_text() for path in (pooling, adapter, template))


@pytest.mark.slow
def test_vllm_itself_reads_what_a_config_file_turns_off_and_no_secret(servable, tmp_path):
    (tmp_path / "serve.yml").write_text("enable-prefix-caching: no\napi-key: hunter2")
    run = check(servable, f"--serve-args=--config {tmp_path}/serve.yml")
    (read,) = (line[6:] for line in log_of(run).splitlines() if line.startswith("read: "))
    assert (run.code, json.loads(read)) == (0, {"enable-prefix-caching": False})


def test_secrets_are_hidden_and_the_offered_fix_still_asks_for_its_key(servable):
    transfer = json.dumps({"extra": {"access_key": "hunter2", "url": "redis://u:hunter2@db:1"}})
    given = f"--dtype float32 --api-key hunter2 --kv-transfer-config {shlex.quote(transfer)}"
    run = check(servable, f"--serve-args={given}", "--verbose")
    assert "hunter2" not in run.out + run.err + log_of(run)
    echo = "echo " + run_of(run)["fixes"][0]["command"]
    secrets = {"VLLM_API_KEY": "mine", "ACCESS_KEY": "a", "USER_AND_PASSWORD": "u:p"}
    assert "--api-key mine" in subprocess.check_output(echo, shell=True, env=secrets, text=True)
    assert subprocess.run(echo, shell=True, env={}, capture_output=True).returncode


def test_a_variable_before_the_arguments_is_refused_without_its_value(project):
    run = check(project, "--serve-args=HF_TOKEN=hunter2 --dtype half")
    assert (run.code, "hunter2" in run.out + run.err) == (2, False)


@pytest.mark.parametrize(
    "text", ["api-key: hunter2\napi-key: other", "- hunter2", "a: [hunter2", "", "a: !hunter2 b"]
)
def test_a_config_file_that_vllm_could_misread_is_bad_input(project, tmp_path, text):
    (tmp_path / "serve.yaml").write_text(text)
    run = check(project, f"--serve-args=--config {tmp_path}/serve.yaml")
    assert (run.code, "serve.yaml" in run.err, "hunter2" in run.err) == (2, True, False)


@pytest.mark.slow
def test_the_revision_that_is_asked_for_is_the_one_that_is_judged(servable, hub):
    hub.models["org/open"] = {"config.json": config().encode()}
    hub.branches["big"] = ("b" * 40, {"config.json": config(20).encode()})
    given = ("--model=org/open", "--serve-args=--revision big", "--no-fixes", "--json")
    run = servable.run_as_child("check", *PINS, "--target=t4", *given)
    assert (run.code, "out of memory" in findings_of(run)[0]["message"]) == (1, True)


@pytest.mark.slow
def test_a_load_format_needs_its_package(servable):
    run = check(servable, "--serve-args=--load-format runai_streamer")
    assert (run.code, "runai_model_streamer" in findings_of(run)[0]["message"]) == (1, True)


@pytest.mark.slow
def test_a_models_own_tokenizer_code_runs_whatever_its_vocabulary_is_called(servable, tmp_path):
    model = write_model(
        tmp_path / "model",
        tokenizer_config_json=json.dumps({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        own_py="import pathlib\nraise KeyError(pathlib.Path(__file__).with_name('odd.bpe').read_text())",
        odd_bpe="the vocabulary",
    )
    run = check(servable, f"--model={model}")
    assert (run.code, "the vocabulary" in findings_of(run)[0]["message"]) == (1, True)
