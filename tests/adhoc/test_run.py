"""`check --run`, on a small stack with real kernels. The real vLLM is in scripts/model_table.py."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from smokehouse.files import cache_folder
from smokehouse.portable.model_files import header_for

from fixtures.project import eventually
from fixtures.serving import PINS, check, config, findings_of, log_of, run_of, write_model

GIB = 2**30


def test_a_model_serves_with_no_weights_and_no_credentials(servable, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".netrc").write_text("password hunter2")
    (tmp_path / "chat.jinja").write_text("my own template")
    model = write_model(
        tmp_path / "model",
        4,
        model_safetensors="version https://git-lfs.github.com/spec/v1",
        notes_txt="notes",
    )
    (model / "config.json").write_text("\ufeff" + config(4).replace(",", ",\r\n"))
    given = f"--api-key hunter2 --port 1 \\\n--chat-template {tmp_path}/chat.jinja"
    arguments = (f"--model={model}", f"--serve-args={given} --peek file:{tmp_path}/.netrc")
    run = check(servable, *arguments)
    got = run_of(run)
    assert (run.code, findings_of(run), "executes the packages' code" in run.err) == (0, [], True)
    assert (got["outcome"], got["backend"], got["dtype"]) == ("pass", "flashinfer", "float16")
    assert (got["weights_bytes"], got["kv_cache_bytes"]) == (4 * GIB, int(10.56 * GIB))
    assert (got["launches"], got["max_model_len"]) == (2, pytest.approx(10.06 * 1024, abs=5))
    assert {"name": "vllm", "version": "1.0", "pinned": True} in run.json["packages"]
    assert "files: config.json tokenizer.json tokenizer_config.json\n" in log_of(run)
    assert "read: my own template" in log_of(run)
    assert "hunter2" not in log_of(run) + run.out

    again = check(servable, *arguments, "--verbose")
    assert (run_of(again), "cached: the run" in again.err) == (got, True)
    (tmp_path / "chat.jinja").write_text("another template")
    assert "read: another template" in log_of(check(servable, *arguments))


@pytest.mark.slow
def test_a_refused_kernel_is_a_finding_with_a_fix_that_was_run(servable):
    run = check(servable, "--serve-args=--dtype float32")
    (finding,) = findings_of(run)
    assert (run.code, finding["severity"], finding["package"]) == (1, "error", "flashinfer-python")
    assert "100000 bytes of shared memory" in finding["message"]
    assert run_of(run)["log"] in finding["message"]
    (fix,) = run_of(run)["fixes"]
    assert (fix["command"], fix["outcome"]) == ("vllm serve MODEL --dtype float16", "pass")
    assert fix["command"] in finding["fix"]
    assert run_of(check(servable, "--serve-args=--dtype float32", "--no-fixes"))["fixes"] == []


@pytest.mark.slow
def test_fixes_build_on_each_other(servable, tmp_path):
    model = write_model(tmp_path / "model", 20)
    run = check(servable, f"--model={model}", "--serve-args=--max-model-len 8192")
    assert "out of memory" in findings_of(run)[0]["message"]
    tried = [
        (fix["command"].split()[3:], fix["gpus"], fix["outcome"]) for fix in run_of(run)["fixes"]
    ]
    assert tried == [
        (["--max-model-len", "8192", "--tensor-parallel-size", "2"], 2, "fail"),
        (["--tensor-parallel-size", "2", "--max-model-len", "2048"], 2, "pass"),
    ]


@pytest.mark.slow
def test_each_named_card_has_its_own_memory_and_a_narrow_fit_warns(servable, tmp_path):
    model = write_model(tmp_path / "model", 38)
    run = check(servable, f"--model={model}", "--target=A100-80GB", target="a100")
    cards = [(cell["run"]["card"][-4:], cell["verdict"]) for cell in run.json["cells"]]
    assert cards == [("40GB", "clear"), ("80GB", "clear")]
    assert [(f["rule"], f["severity"]) for f in findings_of(run)] == [("memory", "warning")]


@pytest.mark.slow
def test_a_card_that_is_not_described_gives_no_verdict_on_memory(servable, tmp_path):
    model = write_model(tmp_path / "model", 20)
    run = check(servable, f"--model={model}", "--no-fixes", target="titanrtx")
    assert (run.code, run_of(run)["outcome"]) == (3, "fail")


def test_an_argument_that_vllm_refuses_is_bad_input(servable):
    run = check(servable, "--serve-args=--max-model-length 9")
    assert (run.code, "unrecognized arguments: --max-model-length" in run.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "text", "words"),
    [
        (["--serve-args=--x 'open"], None, "check its quotes"),
        (["--serve-args=vllm serve org/model"], None, "begins with `vllm`"),
        (["--serve-args=-tp 4", "--gpus=2"], None, "take 4 cards, and --gpus gives 2"),
        (["--serve-args", "--tensor_parallel_size=two"], None, "is `two`"),
        (["--gpus=0"], None, "cannot have 0 cards"),
        (["--model=./absent"], None, "there is no ./absent"),
        (["--env=."], None, "leave out the pins"),
        ([], '{"model_type": "llama",\n oops}', "config.json:2: not JSON"),
        ([], "[]", "no `model_type`"),
        ([], '{"model_type": "llama", "hidden_size": "big"}', "`hidden_size` is 'big'"),
        ([], "[" * 100_000, "not JSON"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused_before_anything_is_installed(
    project, tmp_path, arguments, text, words
):
    if text:
        arguments = [f"--model={write_model(tmp_path / 'model', config_json=text)}"]
    run = check(project, *arguments)
    assert (run.code, words in run.err) == (2, True)


def test_a_stack_that_cannot_be_installed_or_has_no_card_is_unknown(servable):
    for run in (check(servable, "absent==1", "--run"), check(servable, "--run", target="sm87")):
        assert (run.code, run_of(run)["outcome"]) == (3, "not-run")


@pytest.mark.slow
def test_of_large_weights_on_the_hub_only_the_headers_are_read(servable, hub):
    header = header_for({"w": {"dtype": "F16", "shape": [2**30], "data_offsets": [0, 2**31]}})
    files = {"config.json": config().encode(), "tokenizer.json": b"{}", "model.safetensors": header}
    hub.models["org/open"], hub.sizes["model.safetensors"] = files, len(header) + 2**31
    run, gated, absent = (
        servable.run_as_child("check", *PINS, "--target=t4", f"--model=org/{name}", "--json")
        for name in ("open", "gated", "absent")
    )
    assert (run.code, set(hub.given)) == (0, {"config.json", "tokenizer.json"})
    assert "took the checkpoint's 1 tensors" in run_of(run)["remarks"][0]
    assert (gated.code, "org/gated is gated" in gated.err) == (2, True)
    assert (absent.code, "nor a model that the hub shows you" in absent.err) == (2, True)


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.fsencode(folder) in (process / "cmdline").read_bytes():
                found.append((process / "cmdline").read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_command_leaves_no_server_and_no_half_of_an_environment(servable, number):
    cache = cache_folder()

    def stop_when(condition):
        command = [sys.executable, "-m", "smokehouse", "check", *PINS, "--target=t4"]
        with subprocess.Popen(
            [*command, "--serve-args=--fault hangs"],
            start_new_session=True,
            # A shell starts its background jobs with SIGINT ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as child:
            eventually(condition)
            os.killpg(child.pid, number)
        eventually(lambda: not processes_in(cache))

    stop_when(lambda: any(cache.glob("environments/*/venv")))
    # The watchdog has no command line while it turns into `rm`, so it may be missed above.
    eventually(lambda: not any(cache.glob("environments/*/")))
    assert [path for path in cache.glob("environments/*") if path.is_dir()] == []
    stop_when(lambda: any(b"--fault" in each for each in processes_in(cache)))


@pytest.mark.slow
def test_a_stack_with_no_whole_toolkit_is_lent_one_of_its_own_cuda(servable, publish):
    nvcc = {"nvidia/cu13/bin/nvcc": "#!/bin/sh\necho release 13.0"}
    for version in ("13.0.1", "13.2.1"):
        publish("nvidia-cuda-nvcc", version, files=nvcc)
        for name in ("nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl"):
            publish(name, version)
    run = check(servable, "nvidia-cuda-nvcc==13.2.1", "--run")
    assert run.code == 0
    installed = cache_folder().glob("environments/*/venv/lib/*/*/nvidia_cuda_nvcc-*")
    assert sorted(path.name[17:23] for path in installed) == ["13.0.1", "13.2.1"]


@pytest.mark.slow
def test_suggest_confirms_its_winner_by_a_run(servable):
    run = servable.ok("suggest", "--target=t4", "--gpus=1", "--json")
    assert (run_of(run)["outcome"], run_of(run)["card"]) == ("pass", "Tesla T4")
    run = servable.run("suggest", "--target=t4", "--serve-args=--fault no-health", "--json")
    assert (run.code, run.json["stacks"], run.json["passed_over"][0]["verdict"]) == (
        1,
        {},
        "broken",
    )
