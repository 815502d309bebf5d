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

from .outcome import Failed, NotRun, Seen, explain, was_per_target

_CROWDED = re.compile(r"CUDA.{0,20}out of memory|Free memory on device|No space left on device")


def answer_for(job: dict[str, Any]) -> dict[str, Any]:
    try:
        seen = importlib.import_module(job["module"]).run(job["expect"])
        return {"outcome": "pass", **(Seen(seen) if isinstance(seen, str) else seen)._asdict()}
    except NotRun as reason:
        return {"outcome": "not-run", "detail": str(reason)}
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the stack's code may raise anything
        traceback.print_exc()
        failure = error if isinstance(error, Failed) else explain(error, "the stack", "vllm")
        if _CROWDED.search(str(failure)):
            return {"outcome": "not-run", "detail": f"the card or the disk is full: {failure}"}
        return {"outcome": "fail", "detail": str(failure), "fix": failure.fix}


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
