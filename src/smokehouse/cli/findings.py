"""An audit's report in the terminal."""

from smokehouse.audit.findings import Cell, Report, Run
from smokehouse.cli.terminal import MARKS, Terminal

_GIB = 2**30
EXIT_CODES = {"clear": 0, "broken": 1, "unknown": 3}
_VERDICT_MARKS = {"clear": MARKS["pass"], "broken": MARKS["fail"], "unknown": ("?", "yellow")}
_SEVERITY_MARKS = {"error": MARKS["fail"], "warning": ("!", "yellow"), "note": ("·", "dim")}


def show_findings(name: str, report: Report, terminal: Terminal) -> None:
    for finding in report.findings:
        is_general = len(finding.targets) == len(report.cells) > 1
        targets = "every target" if is_general else ", ".join(finding.targets)
        title = (f" {name} on {targets}", "bold")
        terminal.say(_SEVERITY_MARKS[finding.severity], title, f"   {finding.rule}")
        terminal.paragraph(f"{finding.message}\nFix: {finding.fix}", indent=2)


def _memory_of(run: Run) -> str:
    parts = []
    if run.weights_bytes is not None:
        parts.append(f"weights {run.weights_bytes / _GIB:.2f} GiB")
    if run.kv_cache_bytes is not None and run.margin_bytes:
        parts.append(
            f"KV cache {run.kv_cache_bytes / _GIB:.2f} GiB, of which the driver and libraries "
            f"of a real card may take {run.margin_bytes / _GIB:g}"
        )
    if run.max_model_len is not None:
        parts.append(f"longest context {run.max_model_len:,} tokens")
    return f"Memory of a card: {'; '.join(parts)}." if parts else ""


def _show_run(name: str, cell: Cell, run: Run, terminal: Terminal) -> None:
    cards = run.card if run.gpus == 1 else f"{run.gpus} x {run.card}"
    details = filter(None, (cell.verdict, run.backend, run.dtype, f"driver {run.driver}"))
    title = (f" {name} on {cards} ({cell.target}, virtual)", "bold")
    terminal.say(_VERDICT_MARKS[cell.verdict], title, f": {', '.join(details)}")
    for text in filter(None, (_memory_of(run), *run.remarks)):
        terminal.paragraph(text, indent=2)


def show_report(name: str, report: Report, terminal: Terminal) -> None:
    show_findings(name, report, terminal)
    alike: dict[tuple[str, str], list[str]] = {}
    for cell in report.cells:
        if cell.run and cell.run.card:
            _show_run(name, cell, cell.run, terminal)
            continue
        details = [cell.verdict, cell.backend or "", f"driver {cell.oldest_driver} or later"]
        text = ", ".join(filter(None, details[: 3 if cell.oldest_driver else 2]))
        alike.setdefault((cell.verdict, text), []).append(cell.target)
    for (verdict, text), targets in alike.items():
        title = (f" {name} on {', '.join(targets)}", "bold")
        terminal.say(_VERDICT_MARKS[verdict], title, f": {text}")
