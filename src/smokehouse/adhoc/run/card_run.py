"""The user's model on one kind of card: its figures, its findings and the fixes that were tried."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from smokehouse.adhoc.run.fixes import Tried, try_fixes
from smokehouse.adhoc.run.memory import longest_context, warnings_of
from smokehouse.adhoc.run.plan import known_of_card
from smokehouse.adhoc.run.serving import Serving
from smokehouse.adhoc.run.sites import Site
from smokehouse.adhoc.run.trial import Trial, try_serving
from smokehouse.audit.findings import RUN, Finding, Fix, Run
from smokehouse.audit.installation import Installation
from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.remedies import BAD_INPUT, Setup, remedy_for
from smokehouse.errors import BadInput
from smokehouse.models.local import read_config
from smokehouse.probes.model_files import CONFIG
from smokehouse.progress import Progress
from smokehouse.virtual_gpu.cards import CARDS, describe


def doubt(message: str, fix: str, package: str = "vllm") -> Finding:
    return Finding(RUN, "warning", package, message, fix)


@dataclass(frozen=True)
class CardRun:
    site: Site
    installation: Installation
    serving: Serving
    product: str
    driver: str
    progress: Progress

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.serving.files[CONFIG]) if self.serving.files else {}

    def _cards(self, gpus: int) -> str:
        name = CARDS[self.product]["name"]
        return f"a virtual {name}" if gpus == 1 else f"{gpus} virtual {name} cards"

    def _try(self, setup: Setup, seconds: float | None = None) -> Trial:
        known = known_of_card(describe(self.product, self.driver))
        title = "Serving" if seconds is None else f"Trying `{self._command(setup)}`"
        with self.progress.step(f"{title} on {self._cards(setup.gpus)}"):
            return try_serving(self.site, known, self.serving.files, setup, seconds)

    def _command(self, setup: Setup) -> str:
        spelling = setup.backend and BACKENDS[setup.backend].spellings[0]
        has_flag = bool(self.installation.packages["vllm"].stamp("backend-flag"))
        return setup.command(self.serving.model or "MODEL", spelling, has_flag)

    def answer(self) -> tuple[Run, list[Finding]]:
        setup = self.serving.setup
        trial = self._try(setup)
        check, startup, fixes = trial.check, trial.startup, []
        subject = f"{self.serving.model or 'The built-in model'} on {self._cards(setup.gpus)}"
        where = f"\nThe server's log is {trial.log}"
        if check.outcome == "pass":
            memory = describe(self.product, self.driver)["memory"]
            findings = list(warnings_of(trial, setup, memory))
        elif check.outcome == "not-run":
            message = f"{subject} could not be run: {check.detail}{where}"
            findings = [doubt(message, "supply what is lacking, or try it on a real card.")]
        elif (setup.arguments.words or self.serving.model) and BAD_INPUT.search(check.detail):
            fix = "correct --serve-args, or the model's configuration."
            raise BadInput(f"vLLM refuses its input: {check.detail}{where}", fix)
        else:
            tried = try_fixes(Tried(setup, trial), self.serving.fix_seconds, self._try)
            fixes = [Fix(self._command(s), s.gpus, each.check.outcome) for s, each in tried]
            package = self._package_at_fault(trial)
            message = f"{subject} fails: {check.detail}{where}"
            findings = [Finding(RUN, "error", package, message, _fix(trial, package, fixes))]
        run = Run(
            outcome=check.outcome,
            card=CARDS[self.product]["name"],
            gpus=setup.gpus,
            driver=self.driver,
            backend=trial.backend,
            dtype=startup.dtype,
            launches=check.launches,
            weights_bytes=startup.weights,
            kv_cache_bytes=startup.cache and max(startup.cache, 0),
            margin_bytes=startup.margin(setup.gpus),
            max_model_len=longest_context(startup, setup.gpus, self.config),
            seconds=check.seconds,
            log=str(trial.log),
            remarks=tuple(self._remarks(trial)),
            fixes=tuple(fixes),
        )
        return run, findings

    def _remarks(self, trial: Trial) -> Iterator[str]:
        if trial.check.outcome == "pass":
            yield trial.check.detail
        yield from self.serving.remarks
        if self.site.borrowed:
            yield self.site.borrowed
        if reason := trial.found.get("not_isolated"):
            yield f"Neither the network nor your files were hidden from it, since {reason}."

    def _package_at_fault(self, trial: Trial) -> str:
        """The one whose kernel was refused, or whose code raised the error."""
        place = (trial.found.get("raised") or {}).get("place", "")
        module = self.installation.imports.modules.find(re.split(r"[/.]", place)[0])
        package = str(trial.found.get("wheel") or (module.package.name if module else "vllm"))
        return "vllm" if package == "pydantic" else package  # It raises what vLLM's checks found.


def _fix(trial: Trial, package: str, fixes: Sequence[Fix]) -> str:
    remedy = remedy_for(trial.check.detail)
    advice = f"try releases of {package} and of what it uses that came out together."
    lines = [f"{remedy.advice if remedy else advice} That is advice, and was not run."]
    for fix in fixes:
        cards = f" on {fix.gpus} cards" if fix.gpus > 1 else ""
        if fix.outcome == "pass":
            lines[0] = f"this was run{cards}, and passed: {fix.command}"
        else:
            result = "failed too" if fix.outcome == "fail" else "gave no answer"
            lines.append(f"This was run{cards}, and {result}: {fix.command}")
    return "\n".join(lines)
