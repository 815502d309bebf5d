"""A deadline is time without progress."""

import shutil
import subprocess
import time

import pytest
from smokehouse.probes.launch.verdict import with_card_log

from smokehouse.probes import watch
from smokehouse.probes.outcome import explain
from smokehouse.virtual_gpu.log import Log

SPIN = "-c 'while :; do :; done'"


@pytest.fixture
def wait_for(tmp_path):
    """`cicc` is a shell under a compiler's name."""
    shutil.copy("/bin/sh", tmp_path / "cicc")
    (tmp_path / "doing").touch()

    def run(script):
        process = subprocess.Popen(["sh", "-c", script], cwd=tmp_path, start_new_session=True)
        return watch.wait_for(process, 1.5, tmp_path / "doing", watch.LONGEST * 1.5)

    return run


def test_a_compiler_at_work_is_progress_even_in_a_group_of_its_own(wait_for):
    assert wait_for(f"timeout 4 ./cicc {SPIN}; exit 7") == 7


@pytest.mark.parametrize("script", [f"sh {SPIN}", "./cicc -c 'sleep 60; :'"])
def test_spinning_or_a_compiler_that_waits_is_a_hang(wait_for, script):
    with pytest.raises(watch.Hung):
        wait_for(script)


def test_a_compiler_that_never_ends_is_given_up_and_ended(wait_for, monkeypatch, tmp_path):
    monkeypatch.setattr(watch, "LONGEST", 2)
    with pytest.raises(watch.TooLong):
        wait_for("timeout 60 ./cicc -c 'while :; do echo >>alive; done'; :")
    time.sleep(0.1)
    size = (tmp_path / "alive").stat().st_size
    time.sleep(0.2)
    assert (tmp_path / "alive").stat().st_size == size


@pytest.mark.parametrize(("quiet_for", "outcome"), [(1, "not-run"), (600, "fail")])
def test_a_hang_that_keeps_launching_may_be_the_virtual_cards(quiet_for, outcome):
    hung = {"outcome": "fail", "detail": "hung while generating.", "log": ""}
    log = Log(5, int(time.time()) - quiet_for, 0, [], [], [])
    assert with_card_log(hung, log, {"on_virtual_card": True})["outcome"] == outcome


def test_a_pass_that_launched_nothing_is_no_pass():
    passed = {"outcome": "pass", "detail": "fine.", "log": ""}
    result = with_card_log(passed, Log(0, 0, 0, [], [], []), {"on_virtual_card": True})
    assert result["outcome"] == "not-run"


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "has code for"),
        (
            "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
            "newer driver",
        ),
        ("out of resource: shared memory, Required: 81920, Hardware limit: 65536", "shared memory"),
        ("CUDA error: an illegal memory access was encountered", "CUDA_LAUNCH_BLOCKING"),
        ("Selected backend X is not valid. Reason: ['compute capability']", "nor force"),
        ("no attribute 'extended'", "pin the packages"),
    ],
)
def test_an_error_gets_a_fix_that_fits(error, fix):
    assert fix in explain(RuntimeError(error), "the stack", "vllm").fix
