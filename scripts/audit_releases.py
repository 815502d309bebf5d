"""Audit each vLLM release on an A100, as of its own day. It fails if any verdict is unknown.

python scripts/audit_releases.py [VERSION]...
"""

import sys
from pathlib import Path

from packaging.version import Version

import smokehouse
from smokehouse.matrix.read import read_matrix
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

OLDEST = Version("0.6.0")


def releases():
    catalog = Catalog(read_matrix(Path("matrix.yaml")).stacks[0], read_sources(Path()))
    versions = {offer.version for offer in catalog.on_indexes("vllm")}
    return sorted(each for each in versions if each >= OLDEST and not each.is_prerelease)


def main(chosen):
    verdicts = []
    for version in chosen or releases():
        report = smokehouse.check(f"vllm=={version}", target="a100", as_of="release")
        verdicts.append(report.verdict)
        print(f"{version}: {report.verdict}, on Python {report.understood['python']}", flush=True)
        for finding in report.findings:
            print(f"    {finding.severity} {finding.rule}: {finding.message}", flush=True)
    print(", ".join(f"{verdicts.count(each)} {each}" for each in ("clear", "broken", "unknown")))
    return "unknown" in verdicts


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
