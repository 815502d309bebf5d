"""Add a run on each card to an audit's report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from smokehouse.adhoc.run.card_run import CardRun, doubt
from smokehouse.adhoc.run.question import Question
from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import Cell, Finding, Report, Run, verdict_of
from smokehouse.audit.installation import Installation
from smokehouse.errors import Broken, SmokehouseError, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.hardware import cuda
from smokehouse.hardware.targets import Target, find_product, fold_spelling
from smokehouse.progress import Progress
from smokehouse.run.judge_wheels import judge_wheels
from smokehouse.run.plan import driver_for
from smokehouse.run.runners import Runner
from smokehouse.virtual_gpu.cards import card_for, card_named, describe
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

_WARNING = (
    "The run executes the packages' code, with no network and none of your variables or tokens."
)


def _cards_for(target: Target, names: Sequence[str]) -> dict[str, str | None]:
    """Each card to run on, with the name that it only stands in for."""
    cards: dict[str, str | None] = {}
    for name in names or [target.name]:
        if product := card_for(target, [name]):
            is_exact = card_named(name) or fold_spelling(name) == target.name
            cards.setdefault(product, None if is_exact else name)
    return cards


def _without_a_run(cell: Cell, error: SmokehouseError) -> tuple[Cell, list[Finding]]:
    finding = doubt(f"Nothing was run: {error.message}", error.fix)
    if isinstance(error, Broken):
        finding = replace(finding, severity="error")
    return replace(cell, run=Run("fail" if isinstance(error, Broken) else "not-run")), [finding]


def _runs_of(
    cell: Cell,
    names: Sequence[str],
    runner: Runner,
    installation: Installation,
    question: Question,
    progress: Progress,
) -> Iterator[tuple[Cell, list[Finding]]]:
    target = Target(cell.target)
    driver = Deployment(installation, target).driver  # that of --compat, where it is used
    driver = driver or driver_for(cell.oldest_driver, cuda.runtime_major(installation.versions))
    cards = _cards_for(target, names)
    if not (cards and driver):
        error = Unavailable(f"there is no virtual {target} for this stack.", "leave out the run.")
        yield _without_a_run(cell, error)
        return
    for product, stands_in_for in cards.items():
        card, is_memory_known = describe(product, driver), not (stands_in_for and question.model)
        card_run = CardRun(runner, installation, question, card, is_memory_known, progress)
        run, findings = card_run.answer()
        if not is_memory_known:
            message = f"No virtual {stands_in_for} is described, and its memory may differ."
            findings.append(doubt(message, f"name {product}, if the two have the same memory."))
        yield replace(cell, run=run), findings


def with_runs(
    report: Report,
    installation: Installation,
    make_runner: Callable[[], Runner],
    question: Question,
    names: Sequence[str],
    progress: Progress,
) -> Report:
    """`names` are the targets as they were written, since a product names its card."""
    progress.note(_WARNING)
    answers: list[tuple[Cell, list[Finding]]] = []
    with scratch_folder():  # While one is in use, nothing prunes the cache.
        try:
            runner = make_runner()
            stack, versions = installation.stack, installation.versions
            catalog = Catalog(stack, read_sources(Path()))
            judge = judge_wheels(question.files, versions, stack, catalog, progress)
            question = replace(question, judge=judge)
            for cell in report.cells:
                own = [name for name in names if _target_of(name) == cell.target]
                answers += _runs_of(cell, own, runner, installation, question, progress)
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
    return str(find_product(name))
