"""A deadline is time without progress."""

import shutil
import subprocess
import time

import pytest

from smokehouse.probes import supervise
from smokehouse.run.protocol import Known, Probe
from smokehouse.virtual_gpu import log

SPIN = "-c 'while :; do :; done'"


@pytest.fixture
def wait_for(tmp_path):
    """`cicc` is a shell under a compiler's name."""
    shutil.copy("/bin/sh", tmp_path / "cicc")
    (tmp_path / "doing").touch()

    def run(script, longest=12):
        process = subprocess.Popen(["sh", "-c", script], cwd=tmp_path, start_new_session=True)
        return supervise.wait_for(process, 1.5, tmp_path / "doing", longest)

    return run


def test_a_compiler_at_work_is_progress_even_in_a_group_of_its_own(wait_for):
    assert wait_for(f"timeout 4 ./cicc {SPIN}; exit 7") == 7


def test_waiting_for_the_compiler_of_another_probe_is_no_hang(wait_for, tmp_path):
    def start(_folder):
        return subprocess.Popen(f"./cicc {SPIN}", shell=True, cwd=tmp_path, start_new_session=True)

    other = supervise.start_probe(Probe("launch", "", ""), Known(), start, tmp_path)
    try:
        assert wait_for("sleep 3; exit 7") == 7
    finally:
        supervise.end_if_running(other)


def test_launches_are_progress_only_until_a_server_has_warmed_up(wait_for, tmp_path):
    launching = "for n in $(seq 20); do echo $n >card/launches; sleep 0.15; done; exit 7"
    log.start_log(tmp_path / "card")
    with log.warming_up(tmp_path / "card"):
        assert wait_for(launching) == 7
    with pytest.raises(supervise.Hung):
        wait_for(launching)


@pytest.mark.parametrize("script", [f"sh {SPIN}", "./cicc -c 'sleep 60; :'"])
def test_spinning_or_a_compiler_that_waits_is_a_hang(wait_for, script):
    with pytest.raises(supervise.Hung):
        wait_for(script)


def test_a_compiler_that_never_ends_is_given_up_and_ended(wait_for, tmp_path):
    with pytest.raises(supervise.TooLong):
        wait_for("timeout 60 ./cicc -c 'while :; do echo >>alive; done'; :", 3)
    time.sleep(0.1)
    size = (tmp_path / "alive").stat().st_size
    time.sleep(0.2)
    assert (tmp_path / "alive").stat().st_size == size
