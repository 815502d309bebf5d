"""The OCI artifact that goes with a release: its bill of materials, and its evidence."""

import hashlib
import json
from typing import Any

from smokehouse.oci.layout import MANIFEST_TYPE
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.release.gate import Candidate
from smokehouse.release.sbom import sbom_of
from smokehouse.results.builds import Build

EVIDENCE_TYPE = "application/vnd.smokehouse.evidence.v1+json"
SBOM_TYPE = "application/vnd.cyclonedx+json"


def _evidence(candidate: Candidate, build: Build, tag: str) -> dict[str, Any]:
    cells = (cell for cell in candidate.cells if cell.image and cell.image.digest == build.digest)
    return {
        "format": 1,
        "stack": candidate.stack.name,
        "tag": tag,
        "digest": build.digest,
        "notes": list(candidate.notes()),
        "targets": {
            s.target.name: {"required": s.required, "proven": s.proven} for s in candidate.targets
        },
        "build": build.model_dump(mode="json", exclude_none=True),
        "cells": [cell.model_dump(mode="json", exclude_none=True) for cell in cells],
    }


def pushed_artifact(
    registry: Repository, candidate: Candidate, build: Build, image: Manifest, tag: str
) -> Manifest:
    """Its files are pushed; the manifest is the caller's to tag."""

    def pushed(kind: str, document: dict[str, Any], title: str = "") -> dict[str, Any]:
        data = json.dumps(document, indent=1).encode()
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        registry.put_blob(digest, data)
        named = {"annotations": {"org.opencontainers.image.title": title}} if title else {}
        return {"mediaType": kind, "digest": digest, "size": len(data), **named}

    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "artifactType": EVIDENCE_TYPE,
        "config": pushed("application/vnd.oci.empty.v1+json", {}),
        "layers": [
            pushed(SBOM_TYPE, sbom_of(candidate.lock, build), "sbom.cdx.json"),
            pushed(EVIDENCE_TYPE, _evidence(candidate, build, tag), "evidence.json"),
        ],
        "subject": {"mediaType": image.media_type, "digest": image.digest, "size": len(image.data)},
    }
    return Manifest(json.dumps(manifest).encode(), MANIFEST_TYPE)
