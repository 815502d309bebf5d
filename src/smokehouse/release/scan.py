"""Scan an SBOM with Grype, and judge its findings by the matrix's `vulnerabilities`."""

import json
import os
import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from smokehouse.errors import Unavailable, tail
from smokehouse.files import scratch_folder, write_text
from smokehouse.lock.dates import today
from smokehouse.matrix.fields import SEVERITIES
from smokehouse.matrix.schema import Vulnerabilities, VulnerabilityWaiver
from smokehouse.parallel import run_child
from smokehouse.results import now
from smokehouse.results.cells import Outcome
from smokehouse.tools import program

_MOST_LISTED = 20
_OF_A_SYSTEM = ("pkg:deb/", "pkg:rpm/")


@dataclass(frozen=True)
class Scan:
    blocking: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trouble: str | None = None  # why nothing is known, which is no pass

    @property
    def outcome(self) -> Outcome:
        if self.blocking:
            return "fail"
        return "not-run" if self.trouble else "pass"

    @property
    def reasons(self) -> list[str]:
        rest = len(self.blocking) - _MOST_LISTED
        more = [f"{rest} more findings block it too."] if rest > 0 else []
        return [*self.blocking[:_MOST_LISTED], *more, *filter(None, [self.trouble])]


def _run_grype(sbom: dict[str, Any]) -> dict[str, Any]:
    """Settings could hide findings, so it gets only the variables about its database."""
    given = {k: v for k, v in os.environ.items() if not re.match("GRYPE_(?!DB_)", k)}
    ours = {"GRYPE_CHECK_FOR_APP_UPDATE": "false", "GRYPE_DB_VALIDATE_AGE": "false"}
    with scratch_folder() as work:
        write_text(work / "sbom.json", json.dumps(sbom))
        write_text(work / "none.yaml", "{}")
        command = [program("grype"), "sbom:sbom.json", "--config=none.yaml", "--output=json"]
        done = run_child(*command, cwd=work, env=given | ours)
    if done.returncode:
        raise Unavailable(f"Grype fails:\n{tail(done.stderr, 4)}", "let it fetch its database.")
    return dict(json.loads(done.stdout))


def scan(sbom: dict[str, Any], policy: Vulnerabilities) -> Scan:
    try:
        report = _run_grype(sbom)
    except Unavailable as error:
        return Scan(trouble=f"the scan could not run: {error.message}")
    database = report["descriptor"]["db"]
    built = datetime.fromisoformat(database.get("status", database)["built"])
    blocking, waived, below = [], [], 0
    # What Grype ignores by itself is the kernel's, matched through the package of its headers.
    for match in report["matches"]:
        found = match["vulnerability"]
        fixes = found["fix"]["versions"]
        blocks = found["severity"].lower() in SEVERITIES[SEVERITIES.index(policy.severity) :]
        if not blocks or (policy.only_fixed and not fixes):
            below += 1
            continue
        package = "{name} {version}".format(**match["artifact"])
        subject = f"{found['id']} ({found['severity'].lower()}) in {package}"
        waiver = _waiver_for(match, policy)
        if waiver and waiver.until >= today():
            waived.append(f"{subject} is waived until {waiver.until}: {waiver.reason}")
            continue
        fix = f"It is fixed in {', '.join(fixes)}." if fixes else "It has no fix."
        ended = f" Its waiver ended on {waiver.until}." if waiver else ""
        blocking.append(f"{subject}. {fix}{ended}")
    summary = f"scanned with the database of {built:%Y-%m-%d}; {below} findings do not block."
    notes, trouble = [summary, *sorted(set(waived))], None
    if not any(each.get("purl", "").startswith(_OF_A_SYSTEM) for each in sbom["components"]):
        unseen = "the base has no list of dpkg's or RPM's, so its own packages were not scanned"
        if policy.skip_base:
            notes.append(f"{unseen}: {policy.skip_base}")
        else:
            trouble = f"{unseen}. Scan it yourself, and say so in `skip-base`."
    if now() - built > timedelta(days=policy.database_days):
        trouble = (
            f"the scan's database is of {built:%Y-%m-%d}, and so too old. Run `grype db update`."
        )
    return Scan(sorted(set(blocking)), notes, trouble)


def _waiver_for(match: dict[str, Any], policy: Vulnerabilities) -> VulnerabilityWaiver | None:
    """The one that lasts longest. An advisory may be named by any of its ids."""
    known_as = [match["vulnerability"], *(match.get("relatedVulnerabilities") or ())]
    ids = {each["id"].lower() for each in known_as}
    fitting = (
        waiver
        for waiver in policy.waive
        if waiver.id.lower() in ids
        if waiver.package.lower() in ("", match["artifact"]["name"].lower())
    )
    return max(fitting, key=lambda waiver: waiver.until, default=None)
