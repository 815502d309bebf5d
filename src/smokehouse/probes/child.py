"""The process of one probe."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from . import simulated_gpu
from .outcome import Failed, NotRun, explain


def answer_for(job: dict[str, Any]) -> dict[str, str]:
    probe = importlib.import_module(f"{__package__}.{job['module']}")
    try:
        return {"outcome": "pass", "detail": probe.run(job["expect"])}
    except NotRun as reason:
        return {"outcome": "not-run", "detail": str(reason)}
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the stack's code may raise anything
        traceback.print_exc()
        failure = error if isinstance(error, Failed) else explain(error, "the stack", "vllm")
        return {"outcome": "fail", "detail": str(failure), "fix": failure.fix}


def main(request: str, answer: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    result = answer_for(json.loads(Path(request).read_text(encoding="utf-8")))
    text = json.dumps({**result, "per_target": simulated_gpu.was_asked()})
    Path(answer).write_text(text, encoding="utf-8")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Threads that the stack started must not turn an answer into a hang.


if __name__ == "__main__":
    main(*sys.argv[1:])
