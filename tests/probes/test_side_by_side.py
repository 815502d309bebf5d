"""Probes that run beside each other, where a core is spare."""

import pickle
import subprocess
import sys
from pathlib import Path

from smokehouse.engines.vllm.symptoms import FIGURES, TABLE
from smokehouse.probes import early_sequel, supervise
from smokehouse.run.protocol import PLAN_FILE, Known, PageHints, Plan, Probe
from smokehouse.run.runners import observations_in

from fixtures.project import eventually

PROBES = """
import os, pathlib, time

def meet(known, names):
    own, other = map(pathlib.Path, names)
    own.write_text(str(os.getpid()))
    while not other.exists():
        time.sleep(0.02)
    return "met"
"""


def start(folder, waits_for, has_a_spare_core=True, deadline=60):
    """Each probe makes a file of its name, and ends when the file that it waits for is there."""
    probes = tuple(
        Probe("import", own, "ours:meet", expect=(own, other), deadline=deadline, may_overlap=True)
        for own, other in waits_for.items()
    )
    plan = Plan(probes, {"cpu": Known(has_a_spare_core=has_a_spare_core)})
    (folder / PLAN_FILE).write_bytes(pickle.dumps(plan))
    (folder / "ours.py").write_text(PROBES)
    command = [sys.executable, "-m", "smokehouse.probes", folder]
    return plan, subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def endings(plan, supervisor):
    lines = supervisor.communicate()[0].splitlines()
    return sorted((seen.name, seen.ending) for seen in observations_in(lines, plan))


def test_the_first_and_the_last_run_at_once_and_each_runs_once(tmp_path):
    waits_for = {"a": "d", "b": "d", "c": "a", "d": "a"}
    assert endings(*start(tmp_path, waits_for)) == [(name, "finished") for name in waits_for]


def test_without_a_spare_core_they_take_turns(tmp_path):
    run = start(tmp_path, {"a": "b", "b": "b"}, has_a_spare_core=False, deadline=3)
    assert endings(*run)[0] == ("a", "hung")


def test_a_stopped_run_ends_both_and_blames_neither(tmp_path):
    plan, supervisor = start(tmp_path, dict.fromkeys("abc", "never"))
    files = [tmp_path / "a", tmp_path / "c"]
    eventually(lambda: all(file.exists() and file.read_text() for file in files))
    supervisor.terminate()
    assert endings(plan, supervisor) == [(name, "lost") for name in "abc"]
    assert not any(Path("/proc", file.read_text()).exists() for file in files)
    assert not (tmp_path / "b").exists()


def test_an_early_sequel_starts_again_with_each_better_guess(tmp_path, monkeypatch):
    monkeypatch.setattr(early_sequel, "_LOOK_EVERY", 0.02)
    (tmp_path / "cache.py").write_text("PAGE = 32")
    (log := tmp_path / "first.log").touch()
    starts = []

    def start_sequel(page_size):
        def sleep(_folder):
            return subprocess.Popen(["sleep", "60"], start_new_session=True)

        known = Known(page_size=page_size)
        starts.append(supervise.start_probe(Probe("launch", "", ""), known, sleep, tmp_path))
        return starts[-1]

    def state():
        return [(each.known.page_size, each.process.poll()) for each in starts]

    hints = PageHints({"cache.py": r"PAGE = (\d+)"}, FIGURES["page"])
    early = early_sequel.EarlySequel(start_sequel, hints, tmp_path, log)
    try:
        log.write_text(TABLE.figures["page"].line + "\n")
        eventually(lambda: len(starts) == 2)
        assert early.with_page(1600) is starts[1]
        assert state() == [(32, -9), (1600, None)]
        assert early.with_page(64) is starts[2]  # The server's own word overrules its log.
    finally:
        early.close()
    assert state() == [(32, -9), (1600, -9), (64, -9)]
