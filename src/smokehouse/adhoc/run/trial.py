"""One start of the server, on one kind of card. Its answer is kept."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smokehouse.adhoc.run.plan import plan_for_serving
from smokehouse.adhoc.run.serving import with_files_attached
from smokehouse.adhoc.run.sites import Site
from smokehouse.engines.vllm.backends import find_backend
from smokehouse.engines.vllm.probes.forward.startup import Startup, read_startup
from smokehouse.engines.vllm.remedies import Setup
from smokehouse.engines.vllm.serve_arguments import OURS
from smokehouse.files import cache_folder, checksum_of, code_version, write_text
from smokehouse.models.local import Files
from smokehouse.probes.model_files import checksum_of_files
from smokehouse.results.cells import Check
from smokehouse.smoke.answers import read_answers
from smokehouse.smoke.plan import Plan
from smokehouse.smoke.shipping import SHIPPED
from smokehouse.stored import Frozen
from smokehouse.verbose import cache_hit


class _Kept(Frozen):
    check: Check
    found: dict[str, Any]


@dataclass(frozen=True)
class Trial:
    check: Check
    found: Mapping[str, Any]  # what the probe knows of a failure
    startup: Startup
    log: Path

    @property
    def backend(self) -> str | None:
        """One that Smokehouse has no name for keeps vLLM's."""
        known = find_backend(self.startup.backend or "")
        return known.name if known else self.startup.backend


def _key(site: Site, plan: Plan, attached: Files) -> str:
    probes = [probe | {"attached": None, "deadline": None} for probe in plan["probes"]]
    code = code_version(*SHIPPED, "engines/vllm/layout.toml")
    return checksum_of(site.key, plan["targets"], probes, checksum_of_files(attached), code)[:32]


def try_serving(
    site: Site, known: dict[str, Any], files: Files, setup: Setup, seconds: float | None = None
) -> Trial:
    """`known` is what the probes know of the target. `seconds` bounds the whole start."""
    arguments, attached = with_files_attached(setup.arguments.without(*OURS))
    attached |= {f"model/{name}": path for name, path in files.items()}
    expect: dict[str, Any] = {"args": arguments.words, "forced": setup.backend, "gpus": setup.gpus}
    expect |= {"entrypoint": list(site.entrypoint), "is_on_host": site.borrowed is not None}
    if files:
        expect["model"] = {"folder": "model", "path": "", "hint": "", "needs_weights": False}
    plan = plan_for_serving(known, expect, attached, seconds)
    folder = cache_folder() / "runs" / _key(site, plan, attached)
    answer, log = folder / "answer.json", folder / "server.log"
    if answer.exists() and log.exists():
        cache_hit(f"the run {folder.name}")
        os.utime(folder)  # `cache prune` goes by the last use
        kept = _Kept.model_validate_json(answer.read_bytes())
    else:
        (probed,) = read_answers(plan, site.run(plan)).values()
        check = probed.checks[-1]  # The card's own, if that did not answer.
        write_text(log, check.log or check.detail)
        found = {key: probed.found.get(key) for key in ("raised", "wheel", "not_isolated")}
        kept = _Kept(check=check.model_copy(update={"log": None}), found=found)
        if check.outcome != "not-run" and not check.detail.startswith("hung"):
            write_text(answer, kept.model_dump_json())
    return Trial(kept.check, kept.found, read_startup(log.read_text(encoding="utf-8")), log)
