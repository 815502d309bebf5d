"""A process that imports the stack once and forks each probe, and the supervisor's handle on it.

    python -m smokehouse.probes.warm MODULE...

It prints READY. Then, for each line that gives a probe's folder and variables, it prints the
child's process id, and later its exit status.
"""

from __future__ import annotations

import importlib
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import IO, TextIO, cast

from smokehouse.probes import child
from smokehouse.probes.supervise import end_session

READY = "ready"


def _children_can_use_cuda() -> bool:
    """torch refuses CUDA in a child whose parent has touched it, as an import may have."""
    torch = sys.modules.get("torch")
    if not (pid := os.fork()):
        os._exit(bool(torch and torch.cuda._is_in_bad_fork()))
    return os.waitpid(pid, 0)[1] == 0


def _become_probe(folder: Path, variables: dict[str, str], answers: TextIO) -> None:
    os.setsid()
    print(os.getpid(), file=answers)  # only now, so that its session can be ended
    answers.close()
    os.environ.update(variables)
    with Path(os.devnull).open("rb") as nothing, (folder / "log").open("ab") as log:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    child.main(folder)


def main(modules: list[str]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What the stack prints goes to the log.
    for module in modules:
        importlib.import_module(module)
    sys.stdout.flush()
    if not _children_can_use_cuda():
        return
    print(READY, file=answers)
    for line in sys.stdin:
        folder, variables = json.loads(line)
        if not (pid := os.fork()):
            _become_probe(Path(folder), variables, answers)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers)


class WarmParent:
    def __init__(self, modules: list[str], environment: dict[str, str], log: Path) -> None:
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, *modules],
                env=environment,
                bufsize=0,  # so that `select` knows of every line
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)

    def answer(self, timeout: float | None) -> str:
        """Empty if the parent has gone."""
        if not select.select([self._answers], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired("the warm parent", timeout or 0)
        return self._answers.readline().decode().strip()

    def becomes_ready(self, seconds: float) -> bool:
        try:
            return self.answer(seconds) == READY
        except subprocess.TimeoutExpired:
            return False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, folder: Path, variables: dict[str, str]) -> Forked:
        self._requests.write(json.dumps([str(folder), variables]).encode() + b"\n")
        return Forked(self, int(self.answer(None)))

    def close(self) -> None:
        end_session(self._process)


class Forked:
    """As much of a Popen as the supervisor uses."""

    def __init__(self, warm: WarmParent, pid: int) -> None:
        self._warm, self.pid = warm, pid
        self._status: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            self._status = int(self._warm.answer(timeout) or -9)  # Only a kill ends the parent.
        return self._status


if __name__ == "__main__":
    main(sys.argv[1:])
