"""The user's model on one kind of card: its figures, its findings and the fixes that were tried."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from smokehouse.adhoc.run.question import Question
from smokehouse.audit.findings import RUN, Finding, Fix, Run, error_if
from smokehouse.audit.installation import Installation
from smokehouse.credentials import redact
from smokehouse.engines.vllm.backends import BACKENDS, find_backend
from smokehouse.engines.vllm.remedies import (
    CHANGES,
    GIB,
    OUTSIDE_THE_SHARE,
    Failure,
    Setup,
    margin,
    sure_tokens,
)
from smokehouse.errors import BadInput
from smokehouse.files import cache_folder, checksum_of, code_version, write_bytes, write_text
from smokehouse.models import read_config
from smokehouse.portable.model_files import CONFIG, checksum_of_files
from smokehouse.progress import Progress
from smokehouse.results.cells import Numbers
from smokehouse.run.journal import OBSERVATION
from smokehouse.run.plan import plan_for_serving
from smokehouse.run.protocol import Known, Observation, Startup, UserModel
from smokehouse.run.runners import Runner, observe
from smokehouse.run.runners.host import HostRunner
from smokehouse.run.serving import serving_with, with_files_attached
from smokehouse.run.shipping import SHIPPED
from smokehouse.run.verdict import Verdict, judge, numbers_of
from smokehouse.run.watch import Watch
from smokehouse.verbose import cache_hit
from smokehouse.virtual_gpu.description import Card

_MOST_TRIES = 6
_SHARE = "--gpu-memory-utilization"


@dataclass(frozen=True)
class Trial:
    setup: Setup
    seen: Observation
    verdict: Verdict
    log: Path
    numbers: Numbers | None

    @property
    def startup(self) -> Startup:
        return self.seen.account.startup or Startup()

    @property
    def backend(self) -> str | None:
        """One that Smokehouse has no name for keeps vLLM's."""
        known = find_backend(self.startup.backend or "")
        return known.name if known else self.startup.backend


def _is_repeatable(seen: Observation) -> bool:
    """What ended in silence or by a signal may end otherwise on a quieter machine."""
    was_signalled = seen.signals or (seen.account.exit_status or 0) < 0
    has_cause = seen.errors or seen.account.comparison
    is_explained = seen.ending == "mismatch" and has_cause and not was_signalled
    if seen.sequel and seen.sequel.ending != "cannot-tell":
        return _is_repeatable(seen.sequel)
    return bool(seen.ending == "finished" or is_explained)


def try_serving(
    runner: Runner,
    known: Known,
    question: Question,
    setup: Setup,
    watch: Watch,
    seconds: float | None,
) -> Trial:
    """`seconds` bounds each start."""
    arguments, attached = with_files_attached(setup.arguments)
    attached |= {f"model/{name}": path for name, path in question.files.items()}
    attached |= {f"model{name}": path for name, path in question.judge.items()}
    own = UserModel("model") if question.files else None
    serving = serving_with(arguments, runner.entrypoint, own, question.requests)
    serving = replace(serving, backend=setup.backend)
    plan = plan_for_serving(
        known, serving, setup.gpus, attached, seconds, question.variables, question.deadline
    )
    card, model = plan.probes
    code = code_version(*SHIPPED, "engines/vllm/*.toml", "run/plan.py", "run/runners/*.py")
    asked = (serving, setup.gpus, plan.variables, checksum_of_files(attached))
    key = checksum_of(runner.key, known, asked, code)
    folder = cache_folder() / "runs" / key[:32]
    answer, log = folder / "observation.json", folder / "server.log"
    with suppress(OSError, ValueError):  # One that is absent or damaged is made again.
        seen = OBSERVATION.validate_json(answer.read_bytes())
        seen = replace(seen, log=log.read_text(encoding="utf-8"))
        cache_hit(f"the run {folder.name}")
        os.utime(folder)  # `cache prune` goes by the last use
        return Trial(setup, seen, judge(model, known, seen), log, numbers_of(model, seen))

    seen = observe(runner, plan, watch)[-1]
    verdict = judge(model if seen.name == model.name else card, known, seen)
    write_text(log, redact(seen.log or verdict.detail))
    if verdict.outcome != "not-run" and _is_repeatable(seen):
        write_bytes(answer, OBSERVATION.dump_json(replace(seen, log=None)))
    return Trial(setup, seen, verdict, log, numbers_of(model, seen))


def doubt(message: str, fix: str) -> Finding:
    return Finding(RUN, "warning", "vllm", message, fix)


def _changes_after(trial: Trial) -> list[Setup]:
    failure = Failure(trial.setup, trial.startup, trial.backend)
    return [changed for name in trial.verdict.tries for changed in CHANGES[name](failure)]


@dataclass(frozen=True)
class CardRun:
    runner: Runner
    installation: Installation
    question: Question
    card: Card
    is_memory_known: bool  # If not, the card only stands in for the one that was named.
    progress: Progress

    def _cards(self, gpus: int) -> str:
        name = self.card.name
        return f"a virtual {name}" if gpus == 1 else f"{gpus} virtual {name} cards"

    def _try(self, setup: Setup, seconds: float | None = None) -> Trial:
        host = self.runner if isinstance(self.runner, HostRunner) else None
        known = Known(
            target=f"sm{self.card.capability}",
            capability=self.card.capability,
            card=self.card,
            on_host=bool(host),
            has_toolkit=bool(host and host.toolkit),
            borrows_toolkit=bool(host and (not host.toolkit or host.toolkit.is_borrowed)),
        )
        title = "Serving" if seconds is None else f"Trying `{self._command(setup)}`"
        title += f" on {self._cards(setup.gpus)}"
        with self.progress.step(title), Watch(self.progress) as watch:
            return try_serving(self.runner, known, self.question, setup, watch, seconds)

    def _command(self, setup: Setup) -> str:
        spelling = setup.backend and BACKENDS[setup.backend].spellings[0]
        has_flag = bool(self.installation.packages["vllm"].build_info("backend-flag"))
        return setup.command(
            self.question.model or "MODEL", spelling, has_flag, self.question.variables
        )

    def _try_fixes(self, first: Trial) -> Iterator[Fix]:
        """A change that ends in another fault is built on: more cards, then a shorter context."""
        end = time.monotonic() + self.question.fix_seconds
        waiting, tried = _changes_after(first), {first.setup}
        while waiting and len(tried) <= _MOST_TRIES and (left := end - time.monotonic()) > 0:
            if (setup := waiting.pop(0)) in tried:
                continue
            tried.add(setup)
            trial = self._try(setup, left)
            yield Fix(self._command(setup), setup.gpus, trial.verdict.outcome)
            if trial.verdict.outcome == "pass":
                return
            waiting = [*_changes_after(trial), *waiting]

    def answer(self) -> tuple[Run, list[Finding]]:
        setup, model = self.question.setup, self.question.model
        trial = self._try(setup)
        verdict, startup, fixes = trial.verdict, trial.startup, []
        subject = f"{model or 'The built-in model'} on {self._cards(setup.gpus)}"
        detail = f"{verdict.detail}\nThe server's log is {trial.log}"
        if verdict.outcome == "pass":
            findings = list(self._warnings(trial))
        elif verdict.outcome == "not-run":
            fix = "supply what is lacking, or try it on a real card."
            findings = [doubt(f"{subject} could not be run: {detail}", fix)]
        elif verdict.cause == "input" and (setup.arguments.words or model):
            fix = "correct --serve-args, or the model's configuration."
            raise BadInput(f"vLLM refuses its input: {detail}", fix)
        else:
            fixes, involved = list(self._try_fixes(trial)), self._packages_involved(trial)
            severity = error_if(self.is_memory_known or verdict.cause != "memory")
            message, fix = f"{subject} fails: {detail}", _fix(trial, fixes)
            finding = Finding(RUN, severity, involved[0], message, fix, involved=involved)
            findings = [replace(finding, is_mended=any(f.outcome == "pass" for f in fixes))]
        run = Run(
            outcome=verdict.outcome,
            card=self.card.name,
            gpus=setup.gpus,
            driver=self.card.driver.version,
            backend=trial.backend,
            dtype=startup.dtype,
            launches=trial.seen.card and trial.seen.card.launches,
            weights_bytes=startup.weights,
            kv_cache_bytes=startup.cache and max(startup.cache, 0),
            margin_bytes=margin(startup, setup.gpus),
            max_model_len=self._longest_context(trial),
            seconds=trial.seen.seconds,
            log=str(trial.log),
            remarks=tuple(self._remarks(trial)),
            fixes=tuple(fixes),
            numbers=trial.numbers.model_dump(mode="json") if trial.numbers else None,
        )
        return run, findings

    def _longest_context(self, trial: Trial) -> int | None:
        """That the cache holds, less the margin, and that the model has positions for."""
        config = read_config(self.question.files[CONFIG]) if self.question.files else {}
        positions = (config.get("text_config") or config).get("max_position_embeddings")
        fitting = sure_tokens(trial.startup, trial.setup.gpus)
        limit = max(trial.startup.context or 0, positions or 0)
        return min(fitting, limit) if fitting and limit else fitting

    def _warnings(self, trial: Trial) -> Iterator[Finding]:
        if trial.verdict.limit:
            message, fix = trial.verdict.limit, "lower --max-model-len, or add cards."
            yield Finding("memory", "warning", "vllm", f"It is a narrow fit: {message}", fix)
        spare = self.card.memory * (1 - float(trial.setup.arguments.get(_SHARE) or 0))
        if spare < OUTSIDE_THE_SHARE and not trial.startup.takes_all:
            message = (
                f"It is a narrow fit: {_SHARE} leaves {spare / GIB:.2f} GiB of the card, and the "
                f"driver's context and the CUDA graphs may take {OUTSIDE_THE_SHARE / GIB:g} GiB."
            )
            yield Finding("memory", "warning", "vllm", message, f"lower {_SHARE}.")

    def _remarks(self, trial: Trial) -> Iterator[str]:
        if trial.verdict.outcome == "pass":
            yield trial.verdict.detail
        yield from self.question.remarks
        if isinstance(host := self.runner, HostRunner):
            compilers = host.inventory.compilers.items()
            taken = "".join(f"{name} {version}, " for name, version in compilers if name != "nvcc")
            yield f"From this machine it had {taken}glibc {host.inventory.glibc} and its libraries."
            if host.toolkit and host.toolkit.is_borrowed:
                yield "It borrowed NVIDIA's CUDA toolkit, since the stack has no whole one."

    def _packages_involved(self, trial: Trial) -> tuple[str, ...]:
        """First the one whose kernel was refused or whose code raised, and then its callers."""
        frames = trial.verdict.error.frames if trial.verdict.error else ()
        files = (frame.file for frame in reversed(frames) if frame.is_installed)
        tops = (re.split(r"[/.]", file)[0] for file in files)
        modules = filter(None, map(self.installation.imports.modules.find, tops))
        names = [trial.verdict.wheel, *(module.package.name for module in modules), "vllm"]
        # pydantic raises what vLLM's checks found.
        return tuple(dict.fromkeys(name for name in names if name and name != "pydantic"))


def _fix(trial: Trial, fixes: Sequence[Fix]) -> str:
    lines = [f"{trial.verdict.fix} That is advice, and was not run."]
    for fix in fixes:
        cards = f" on {fix.gpus} cards" if fix.gpus > 1 else ""
        if fix.outcome == "pass":
            lines[0] = f"this was run{cards}, and passed: {fix.command}"
        else:
            result = "failed too" if fix.outcome == "fail" else "gave no answer"
            lines.append(f"This was run{cards}, and {result}: {fix.command}")
    return "\n".join(lines)
