"""What one command costs."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Cost:
    seconds: float
    received: int
    memory: int


def received():
    """By the whole machine, so that uv's traffic, headers and waste all count."""
    counters = Path("/sys/class/net").glob("*/statistics/rx_bytes")
    return sum(int(counter.read_text()) for counter in counters if counter.parts[4] != "lo")


def descends_from(process, ancestor):
    """A probe has a session of its own, so only its parents tell whose it is."""
    while process not in (0, ancestor):
        process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    return process == ancestor


def is_in_a_container(process):
    return (process / "ns/pid").readlink() != Path("/proc/self/ns/pid").readlink()


def memory_of(command):
    """Of a command, its workers and all containers together, with shared pages counted once."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if is_in_a_container(process) or descends_from(int(process.name), command):
                sizes = re.findall(r"^Pss: +(\d+)", (process / "smaps_rollup").read_text(), re.M)
                total += 1024 * sum(map(int, sizes))
    return total


def measure(*command, output=subprocess.DEVNULL, errors=None, statuses=(0,), **environment):
    os.sync()
    before, started = received(), time.monotonic()
    child = subprocess.Popen(
        command, env=os.environ | environment, stdout=output, stderr=errors, start_new_session=True
    )
    ended, peak = threading.Event(), [0]

    def watch():
        while not ended.wait(0.25 if time.monotonic() - started < 20 else 2):  # It has a cost.
            peak[0] = max(peak[0], memory_of(child.pid))

    threading.Thread(target=watch, daemon=True).start()
    if child.wait() not in statuses:
        sys.exit(f"failed: {command}")
    ended.set()
    return Cost(time.monotonic() - started, received() - before, peak[0])
