"""Add a run on each card to an audit's report."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from smokehouse.adhoc.run.fixes import Tried, try_fixes
from smokehouse.adhoc.run.memory import longest_context, warnings_of
from smokehouse.adhoc.run.serving import Serving
from smokehouse.adhoc.run.sites import Site
from smokehouse.adhoc.run.trial import Trial, try_serving
from smokehouse.audit.findings import RUN, Cell, Finding, Fix, Report, Run, verdict_of
from smokehouse.audit.installation import Installation
from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.remedies import BAD_INPUT, Setup, remedy_for
from smokehouse.errors import BadInput, Broken, SmokehouseError, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.hardware import cuda
from smokehouse.hardware.targets import Target, find_product, find_target, fold_spelling
from smokehouse.models.local import read_config
from smokehouse.probes.model_files import CONFIG
from smokehouse.progress import Progress
from smokehouse.smoke.plan import driver_for, known_of_card
from smokehouse.virtual_gpu.cards import CARDS, card_for, card_named, describe

_WARNING = (
    "The run executes the packages' code, with no network and none of your variables or tokens."
)


def _doubt(message: str, fix: str, package: str = "vllm") -> Finding:
    return Finding(RUN, "warning", package, message, fix)


@dataclass(frozen=True)
class _CardRun:
    """The user's model on one kind of card."""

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
            findings = [_doubt(message, "supply what is lacking, or try it on a real card.")]
        elif BAD_INPUT.search(check.detail):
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
        owners = self.installation.owners.get(re.split(r"[/.]", place)[0], {"vllm"})
        package = str(trial.found.get("wheel") or min(owners, default="vllm"))
        return "vllm" if package == "pydantic" else package  # It raises what vLLM's checks found.


def _fix(trial: Trial, package: str, fixes: Sequence[Fix]) -> str:
    remedy = remedy_for(trial.check.detail)
    advice = f"pin releases of {package} and of what it uses that came out together."
    lines = [f"{remedy.advice if remedy else advice} That is advice, and was not run."]
    for fix in fixes:
        cards = f" on {fix.gpus} cards" if fix.gpus > 1 else ""
        if fix.outcome == "pass":
            lines[0] = f"this was run{cards}, and passed: {fix.command}"
        else:
            result = "failed too" if fix.outcome == "fail" else "gave no answer"
            lines.append(f"This was run{cards}, and {result}: {fix.command}")
    return "\n".join(lines)


def _cards_for(target: Target, names: Sequence[str]) -> dict[str, str | None]:
    """Each card to run on, with the name that it only stands in for."""
    cards: dict[str, str | None] = {}
    for name in names or [target.name]:
        if product := card_for(target, [name]):
            is_exact = card_named(name) or fold_spelling(name) == target.name
            cards.setdefault(product, None if is_exact else name)
    return cards


def _without_a_run(cell: Cell, error: SmokehouseError) -> tuple[Cell, list[Finding]]:
    finding = _doubt(f"Nothing was run: {error.message}", error.fix)
    if isinstance(error, Broken):
        finding = replace(finding, severity="error")
    return replace(cell, run=Run("fail" if isinstance(error, Broken) else "not-run")), [finding]


def _runs_of(
    cell: Cell,
    names: Sequence[str],
    site: Site,
    installation: Installation,
    serving: Serving,
    progress: Progress,
) -> Iterator[tuple[Cell, list[Finding]]]:
    target = Target(cell.target)
    versions = {name: package.version for name, package in installation.packages.items()}
    driver = installation.stack.drivers.get(target)
    driver = driver or driver_for(cell.oldest_driver, cuda.runtime_major(versions))
    cards = _cards_for(target, names)
    if not (cards and driver):
        error = Unavailable(f"there is no virtual {target} for this stack.", "leave out the run.")
        yield _without_a_run(cell, error)
        return
    for product, stands_in_for in cards.items():
        run, findings = _CardRun(site, installation, serving, product, driver, progress).answer()
        if stands_in_for and serving.model:
            message = f"No virtual {stands_in_for} is described, and its memory may differ."
            findings = [
                replace(each, severity="warning") if _is_memory(each) else each for each in findings
            ]
            findings.append(_doubt(message, f"name {product}, if the two have the same memory."))
        yield replace(cell, run=run), findings


def _is_memory(finding: Finding) -> bool:
    return bool(re.search(r"out of memory|KV cache|cache blocks", finding.message))


def with_runs(
    report: Report,
    installation: Installation,
    make_site: Callable[[], Site],
    serving: Serving,
    names: Sequence[str],
    progress: Progress,
) -> Report:
    """`names` are the targets as they were written, since a product names its card."""
    progress.note(_WARNING)
    answers: list[tuple[Cell, list[Finding]]] = []
    with scratch_folder():  # While one is in use, nothing prunes the cache.
        try:
            site = make_site()
            for cell in report.cells:
                own = [name for name in names if _target_of(name) == cell.target]
                answers += _runs_of(cell, own, site, installation, serving, progress)
        except (Broken, Unavailable) as error:
            done = {cell.target for cell, _ in answers}
            answers += [_without_a_run(c, error) for c in report.cells if c.target not in done]
    cells, findings = [], list(report.findings)
    for cell, own_findings in answers:
        audited = [each for each in report.findings if cell.target in each.targets]
        cells.append(replace(cell, verdict=verdict_of([*audited, *own_findings])))
        findings += [replace(each, targets=(cell.target,)) for each in own_findings]
    return replace(report, findings=tuple(dict.fromkeys(findings)), cells=tuple(cells))


def _target_of(name: str) -> str:
    return str(find_target(name) or find_product(name))
