"""What a person sees of a running probe, and what is left of an interrupted run."""

import json
import os
import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from smokehouse.cli.terminal import Terminal
from smokehouse.engines.vllm.symptoms import STAGES, TABLE
from smokehouse.files import write_text
from smokehouse.probes import stages, supervise
from smokehouse.run.journal import Journal
from smokehouse.run.plan import plan_for_serving
from smokehouse.run.protocol import STAGE, Known, Observation, Plan, Probe, Serving, Stage
from smokehouse.run.watch import Watch

PROBE = Probe("launch", "serving", "", stages=STAGES)


@pytest.mark.parametrize("words", TABLE.stages)
def test_each_stage_is_known_by_a_real_line(words):
    line = TABLE.stages[words].line
    assert [each for pattern, each in STAGES.items() if re.search(pattern, line)] == [words]


def test_a_probe_is_followed_through_its_log_its_compilers_and_its_own_steps(tmp_path, monkeypatch):
    (module := tmp_path / "cached_ops/batch_prefill_with_kv_cache_f16").mkdir(parents=True)
    units = ("built.o", "called.o", "not-called.o", "waiting.o")
    rules = [f"build $name/{unit}: cuda_compile a.cu" for unit in units]
    (module / "build.ninja").write_text("\n".join([*rules, "build $name/a.so: link built.o"]))
    for file in (
        *units[:3],
        "called.o.lazy/put-off",
        "called.o.lazy/reads",
        "not-called.o.lazy/put-off",
    ):
        write_text(module / file, "")
    script = f"""
        until_told() {{ until grep -q "$1" {tmp_path}/told; do sleep 0.02; done; }}
        until_told starting
        echo 'Loading model from scratch...' >>log; until_told loading
        (cd {module}; until_told FlashInfer)
        printf 'Capturing CUDA graphs: 10%%\\r' >>log; until_told capturing
        printf 'asking' >doing; until_told asking
    """
    (told := tmp_path / "told").touch()
    monkeypatch.setattr(stages, "_LOOK_EVERY", 0.02)
    with told.open("a", buffering=1) as output, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", output)
        running = supervise.start_probe(
            replace(PROBE, deadline=20),
            Known(target="sm80"),
            lambda folder: subprocess.Popen(
                ["sh", "-c", script], cwd=folder, start_new_session=True
            ),
            tmp_path,
        )
        supervise.observation_of(running)
    said = [Stage(*json.loads(line.removeprefix(STAGE))) for line in told.read_text().splitlines()]
    assert list(dict.fromkeys(stage.words for stage in said)) == [
        "starting",
        "loading the model",
        "compiling FlashInfer's batch_prefill (2 of 4 files)",
        "capturing CUDA graphs",
        "asking",
    ]
    assert "".join(stage.log for stage in said).encode() == (tmp_path / "log").read_bytes()


def test_a_log_has_each_change_of_stage_and_an_interruption_names_the_last(capsys):
    def interrupted_run():
        with Watch(Terminal(as_json=False)) as watch:
            watch.goes_on(Stage("sm80", "llama", "starting", "of another check\n"))
            watch.has_ended(Observation("llama", "finished", targets=("sm80",), seconds=3), "pass")
            watch.goes_on(Stage("sm80", "serving", "warming up", "one\n"))
            watch.goes_on(Stage("sm80", "serving", "warming up", "https://me:secret@host/two\n"))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_run()
    *lines, last = capsys.readouterr().err.splitlines()
    assert lines == [
        "  sm80: llama, starting",
        "  ✓ sm80: llama, 3 s",
        "  sm80: serving, warming up",
    ]
    text, _, path = last.partition(" Its log is ")
    assert text == "sm80 serving was stopped while warming up."
    assert re.fullmatch(r"one\nhttps://((?!secret).)*host/two\n", Path(path).read_text())


def test_a_terminal_has_one_live_line_for_each_running_check(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal(as_json=False)
    with terminal.step("Launching"), Watch(terminal) as watch:
        for target in ("sm80", "sm90"):
            watch.goes_on(Stage(target, "llama", "loading"))
            watch.goes_on(Stage(target, "model", "loading"))
            watch.goes_on(Stage(target, "model's numbers", "loading"))
        watch.goes_on(Stage("sm80", "llama", "answering"))
        watch.has_ended(Observation("model", "finished", targets=("sm90",)), "pass")
    last_frame = capsys.readouterr().err.rpartition("Launching")[2]
    assert re.findall(r"sm\d+: [\w' ]+, [a-z]+", last_frame) == [
        "sm80: llama, answering",
        "sm80: model's numbers, loading",
        "sm90: llama, loading",
    ]


def test_a_second_start_is_named_for_its_check():
    known, serving = Known(target="sm80"), Serving(("serve",))
    model = plan_for_serving(known, serving, 1, {}, None, {}).probes[-1]
    assert (model.name, model.sequel.name) == ("launch-model", "launch-model's numbers")


def test_a_passed_check_is_taken_up_only_soon_and_for_the_same_question(tmp_path, monkeypatch):
    (config := tmp_path / "config.json").write_text("{}")
    probe = replace(PROBE, attached={"model/config.json": os.fspath(config)})
    on_hardware = Probe("forward", "llama", "")
    plan, journal = Plan((probe, on_hardware), {"sm80": Known()}), Journal({"sm80": "image"})
    for each in plan.probes:
        journal.keep(each, Observation(each.name, "finished", targets=("sm80",)))
    assert list(journal.answered(plan)) == [("sm80", "serving")]
    assert not Journal({"sm80": "another image"}).answered(plan)
    with monkeypatch.context() as patch:
        later = time.time() + 25 * 3600
        patch.setattr(time, "time", lambda: later)
        assert not journal.answered(plan)
    config.write_text('{"rope_theta": 1}')
    assert not journal.answered(plan)


def test_a_log_leaves_a_new_count_for_its_next_sign_of_life(capsys, monkeypatch):
    monkeypatch.setattr("smokehouse.cli.terminal._QUIET_SECONDS", 0.2)
    terminal, log = Terminal(as_json=False), ""

    def wait_for(words):
        nonlocal log
        for _ in range(500):
            if words in (log := log + capsys.readouterr().err):
                return
            time.sleep(0.02)
        pytest.fail(f"{words!r} is not in {log!r}")

    with terminal.step("Launching"):
        wait_for("  Launching, at ")
        for left in (9, 8, 7):
            terminal.stage("sm80", f"waiting for {left} of 9 requests")
        wait_for("  sm80, waiting for 7 of 9 requests, at ")
    changes = [line for line in log.splitlines() if ", at " not in line]
    assert changes == ["Launching...", "  sm80, waiting for 9 of 9 requests"]
