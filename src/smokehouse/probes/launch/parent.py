"""A process that imports the stack once, and forks each probe from there.

    python -m smokehouse.probes.launch.parent MODULE...

It prints READY. Then, for each line that gives a probe's folder and variables, it prints the
child's process id, and later its exit status.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from pathlib import Path
from typing import TextIO

from .. import child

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


if __name__ == "__main__":
    main(sys.argv[1:])
