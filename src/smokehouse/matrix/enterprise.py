"""The nightly workflow for GitHub Enterprise Server, made from the one for github.com.

That server has only version 3 of the artifact actions. github.com fails a job that names this
version even in a step that is skipped, so one file cannot serve both.
"""

import re

MARK = "# This is for GitHub Enterprise Server. `smokehouse init --update` knows so by this line.\n"
_UPLOAD = "actions/upload-artifact@c24449f33cd45d4826c6702db7e49f7cdb9b551d # v3.2.1-node20"
_DOWNLOAD = "actions/download-artifact@a9bc5e6ef2cb54c177f32aa5726adaa15e7e2d59 # v3.1.0"
_OF_THE_GATE = """\
          path: artifacts/
      - run: |
          mkdir -p results
          for artifact in artifacts/results-*; do
            if [ -d "$artifact" ]; then cp -r "$artifact/." results/; fi
          done
"""
# Version 3 fetches one artifact by its name, or else all. Jobs can add files to the same one.
_ARTIFACTS = {
    r"actions/upload-artifact@.*": _UPLOAD,
    r"actions/download-artifact@.*": _DOWNLOAD,
    r"name: results-build-.*": "name: results-build",
    r"pattern: results-build-\*\n.*merge-multiple.*": "name: results-build",
    r" +pattern: results-\*\n(?: {10}.*\n)+": _OF_THE_GATE,
}
# It cannot fetch those of another run, so the gate never runs alone.
_OF_A_LONE_GATE = (
    r" {4}inputs:\n(?: {6}.*\n)+",
    r" +if: \$\{\{ !inputs\.judge \}\}\n",
    r" && !inputs\.judge",
    r" +actions: read .*\n",
    r" +# .*overdue\.yml.*\n",
)


def for_enterprise_server(nightly: str) -> str:
    for pattern, replacement in (_ARTIFACTS | dict.fromkeys(_OF_A_LONE_GATE, "")).items():
        nightly = re.sub(pattern, replacement, nightly)
    return MARK + nightly
