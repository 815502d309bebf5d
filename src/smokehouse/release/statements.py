"""What is said of a release: its evidence and its provenance. With `sign`, it is attested."""

from collections.abc import Sequence
from typing import Any

from smokehouse import __version__
from smokehouse.errors import Broken
from smokehouse.release.evidence import TargetEvidence
from smokehouse.release.gate import Candidate
from smokehouse.results import now
from smokehouse.results.builds import Build
from smokehouse.tools.cosign import Cosign

PROVENANCE, SBOM, EVIDENCE = "slsaprovenance1", "cyclonedx", "urn:smokehouse:evidence:v1"


def _proof(evidence: TargetEvidence) -> dict[str, Any]:
    proof: dict[str, Any] = {"required": evidence.required, "proven": evidence.proven}
    for key, used in (("real", evidence.ran_on("forward")), ("virtual", evidence.ran_on("launch"))):
        if used:
            proof[key] = used.model_dump(exclude_none=True)
    return proof


def evidence_of(
    candidate: Candidate, build: Build, tag: str, notes: Sequence[str], with_logs: bool
) -> dict[str, Any]:
    own = (cell for cell in candidate.cells if cell.image and cell.image.digest == build.digest)
    left_out: Any = None if with_logs else {"checks": {"__all__": {"log", "kernels"}}}
    return {
        "format": 1,
        "stack": candidate.stack.name,
        "tag": tag,
        "digest": build.digest,
        "time": now().isoformat(),
        "notes": list(notes),
        "targets": {each.target.name: _proof(each) for each in candidate.targets},
        "build": build.model_dump(mode="json", exclude_none=True),
        "cells": [
            cell.model_dump(mode="json", exclude_none=True, exclude=left_out) for cell in own
        ],
    }


def provenance_of(candidate: Candidate, build: Build) -> dict[str, Any]:
    """SLSA's, version 1, from the build's own signed record."""
    lock, by = candidate.lock, build.built_by or {}
    base, _, base_digest = build.base.partition("@sha256:")
    inputs: list[dict[str, Any]] = [{"name": base, "digest": {"sha256": base_digest}}]
    if by.get("commit"):
        inputs.append({"uri": f"git+{by['repository']}", "digest": {"gitCommit": by["commit"]}})
    for each in (*lock.packages, *(lock.conda or ())):
        inputs.append({"name": each.file, "digest": {"sha256": each.sha256}})
    parameters = {
        "stack": build.stack,
        "lock": f"sha256:{build.lock}",
        "overrides": build.overrides,
    }
    run = {"invocationId": by["run"]} if "run" in by else {}
    return {
        "buildDefinition": {
            "buildType": "urn:smokehouse:build:v1",
            "externalParameters": parameters,
            "resolvedDependencies": inputs,
        },
        "runDetails": {
            "builder": {"id": by.get("builder", "unknown"), "version": {"smokehouse": __version__}},
            "metadata": {"finishedOn": f"{build.time:%Y-%m-%dT%H:%M:%SZ}", **run},
        },
    }


def sign_release(cosign: Cosign, image: str, statements: dict[str, dict[str, Any]]) -> None:
    """The signature comes last, so an image that has one has all. It is made once."""
    try:
        cosign.verify_image(image)
    except Broken:
        for kind, predicate in statements.items():
            cosign.attest(image, kind, predicate)
        cosign.sign_image(image)
        cosign.verify_image(image)
