"""One start of the server, on one kind of card. What was observed is kept."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from smokehouse.credentials import redact
from smokehouse.engines.vllm.backends import find_backend
from smokehouse.engines.vllm.remedies import Setup
from smokehouse.files import cache_folder, checksum_of, code_version, write_bytes, write_text
from smokehouse.models.local import Files
from smokehouse.portable.model_files import checksum_of_files
from smokehouse.run.plan import plan_for_serving
from smokehouse.run.protocol import Known, Observation, Startup, UserModel
from smokehouse.run.runners import OBSERVATION, Runner, observe
from smokehouse.run.serving import serving_with, with_files_attached
from smokehouse.run.shipping import SHIPPED
from smokehouse.run.verdict import Verdict, judge
from smokehouse.verbose import cache_hit


@dataclass(frozen=True)
class Trial:
    setup: Setup
    seen: Observation
    verdict: Verdict
    log: Path

    @property
    def startup(self) -> Startup:
        return self.seen.account.startup or Startup()

    @property
    def backend(self) -> str | None:
        """One that Smokehouse has no name for keeps vLLM's."""
        known = find_backend(self.startup.backend or "")
        return known.name if known else self.startup.backend


def try_serving(
    runner: Runner, known: Known, files: Files, setup: Setup, seconds: float | None = None
) -> Trial:
    """`seconds` bounds the whole start."""
    arguments, attached = with_files_attached(setup.arguments)
    attached |= {f"model/{name}": path for name, path in files.items()}
    serving = serving_with(arguments, runner.entrypoint, UserModel("model") if files else None)
    serving = replace(serving, backend=setup.backend)
    plan = plan_for_serving(known, serving, setup.gpus, attached)
    card, model = plan.probes
    code = code_version(*SHIPPED, "engines/vllm/*.toml", "run/plan.py", "run/runners/*.py")
    key = checksum_of(runner.key, known, serving, setup.gpus, checksum_of_files(attached), code)
    folder = cache_folder() / "runs" / key[:32]
    answer, log = folder / "observation.json", folder / "server.log"
    with suppress(OSError, ValueError):  # One that is absent or damaged is made again.
        seen = OBSERVATION.validate_json(answer.read_bytes())
        seen = replace(seen, log=log.read_text(encoding="utf-8"))
        cache_hit(f"the run {folder.name}")
        os.utime(folder)  # `cache prune` goes by the last use
        return Trial(setup, seen, judge(model, known, seen), log)

    model = replace(model, longest=seconds)
    seen = observe(runner, replace(plan, probes=(card, model)))[-1]
    verdict = judge(model if seen.name == model.name else card, known, seen)
    write_text(log, redact(seen.log or verdict.detail))
    # What ended in silence or by a signal may end otherwise on a quieter machine.
    was_signalled = seen.signals or (seen.account.exit_status or 0) < 0
    is_explained = seen.ending == "mismatch" and seen.errors and not was_signalled
    if verdict.outcome != "not-run" and (seen.ending == "finished" or is_explained):
        write_bytes(answer, OBSERVATION.dump_json(replace(seen, log=None)))
    return Trial(setup, seen, verdict, log)
