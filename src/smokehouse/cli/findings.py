"""An audit's report in the terminal."""

from smokehouse.audit.findings import Report
from smokehouse.cli.terminal import MARKS, Terminal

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


def show_report(name: str, report: Report, terminal: Terminal) -> None:
    show_findings(name, report, terminal)
    alike: dict[tuple[str, str], list[str]] = {}
    for cell in report.cells:
        details = [cell.verdict, cell.backend or "", f"driver {cell.oldest_driver} or later"]
        text = ", ".join(filter(None, details[: 3 if cell.oldest_driver else 2]))
        alike.setdefault((cell.verdict, text), []).append(cell.target)
    for (verdict, text), targets in alike.items():
        terminal.say(
            _VERDICT_MARKS[verdict], (f" {name} on {', '.join(targets)}", "bold"), f": {text}"
        )
