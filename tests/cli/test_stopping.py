"""A command that is stopped while an index keeps it waiting."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from smokehouse.errors import DISK_IS_FULL, Unavailable

# The small stack is read by processes, as a large one would be.
COMMAND = """
import sys
from smokehouse.cli.main import main
from smokehouse.facts import gather
gather._WORTH_PROCESSES = int(sys.argv[1])
sys.exit(main(sys.argv[2:]))
"""


def session_of(leader):
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, session, *_ = stat.read_text().rpartition(")")[2].split()
            if int(session) == leader and state != "Z":
                members.append(stat.parent.name)
    return members


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(
    ("arguments", "stalled"),
    [("0 audit", "/files/"), ("1000000000 audit", "/files/"), ("0 lock --upgrade", "/simple/")],
    ids=["processes", "threads", "uv"],
)
def test_it_does_not_wait_for_the_index_and_leaves_no_process(
    small, index, arguments, stalled, number
):
    small.locked()
    index.stalls = (stalled, asked := threading.Event())
    if "lock" in arguments:
        small.write(as_of="none")  # So that uv is the first to ask.
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND, *arguments.split()],
        cwd=small.folder,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        assert asked.wait(60)
        os.kill(child.pid, number)
        # The index would keep it waiting for a minute.
        assert child.wait(30) == (-number if number == signal.SIGKILL else 130)
    deadline = time.monotonic() + 30
    while session_of(child.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert session_of(child.pid) == []


def test_the_draft_of_a_killed_command_is_swept_from_the_images(small):
    small.locked()
    (draft := small.images / ".0123456789ab.part").touch()
    small.ok("render")
    assert not draft.exists()


def test_a_full_disk_is_named_whoever_meets_it(small, monkeypatch):
    assert (
        Unavailable("uv: No space left on device (os error 28)", "try again.").fix == DISK_IS_FULL
    )
    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda _, data: write(Path("/dev/full"), data))
    run = small.run("init")
    assert (run.code, DISK_IS_FULL in run.err) == (3, True)
