"""The process of one probe."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import re
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from .outcome import Failed, NotRun, Seen, explain, root_cause, was_per_target

# Faults of the machine, by what the stack says of them.
_NOT_THE_IMAGES = {
    r"No space left": "the disk is full",
    r"Killed signal terminated|died due to signal 9|\bKilled\n": "a compiler ran out of memory",
    r"Failed to (download|get checksums|load cubin)|Invalid checksums\.txt": (
        "NVIDIA's kernel store is out of reach"
    ),
}
_OF_A_REAL_CARD = {r"CUDA.{0,20}out of memory|Free memory on device": "the card is full"}


def answer_for(job: dict[str, Any]) -> dict[str, Any]:
    try:
        seen = importlib.import_module(job["module"]).run(job["expect"])
        return {"outcome": "pass", **(Seen(seen) if isinstance(seen, str) else seen)._asdict()}
    except NotRun as reason:
        return {"outcome": "not-run", "detail": str(reason)}
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the stack's code may raise anything
        traceback.print_exc()
        failure = error if isinstance(error, Failed) else explain(error, "the stack", "vllm")
        shared = {} if job["expect"].get("on_virtual_card") else _OF_A_REAL_CARD
        for pattern, cause in (_NOT_THE_IMAGES | shared).items():
            if re.search(pattern, f"{failure} {root_cause(error)}"):
                return {"outcome": "not-run", "detail": f"{cause}: {failure}"}
        return {
            "outcome": "fail",
            "detail": str(failure),
            "fix": failure.fix,
            "found": failure.found,
        }


def main(folder: Path) -> None:
    faulthandler.enable()
    with (folder / "stack").open("w") as stack:
        faulthandler.register(signal.SIGUSR1, stack)
        result = answer_for(json.loads((folder / "job").read_text(encoding="utf-8")))
    text = json.dumps({**result, "per_target": was_per_target()})
    (folder / "answer").write_text(text, encoding="utf-8")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Threads that the stack started must not turn an answer into a hang.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
