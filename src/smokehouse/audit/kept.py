"""Reports that are kept, so that asking again takes no time. That is why this imports little."""

import pickle
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from smokehouse.audit.findings import UNREAD, Report
from smokehouse.files import cache_folder, checksum_of, code_version, write_bytes
from smokehouse.verbose import cache_hit

SMALLEST_KEPT = 10**8  # bytes of wheels. A smaller stack is judged again at once.


def entry_for(*inputs: object) -> Path:
    """Waivers end, and dates move, with the day."""
    ours = code_version("**/*.py", "**/*.toml", "**/*.txt")
    key = checksum_of(ours, datetime.now(UTC).date(), *inputs)
    return cache_folder() / "reports" / f"{key[:32]}.pickle"


def kept_report(entry: Path, seconds: float = 86_400) -> Report | None:
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
        if 0 <= time.time() - entry.stat().st_mtime < seconds:
            report: Report = pickle.loads(entry.read_bytes())
            cache_hit("the report")
            return report
    return None


def keep_report(entry: Path, report: Report, wheel_bytes: int) -> None:
    """What could not be read may be readable the next time."""
    is_settled = not any(finding.rule == UNREAD for finding in report.findings)
    if is_settled and wheel_bytes >= SMALLEST_KEPT:
        write_bytes(entry, pickle.dumps(report))
