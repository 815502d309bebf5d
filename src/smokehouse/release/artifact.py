"""Artifacts beside an image in its registry: JSON files, with the image as their subject."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from smokehouse.oci.layout import MANIFEST_TYPE
from smokehouse.oci.registry import Manifest, Repository

EVIDENCE_TYPE = "application/vnd.smokehouse.evidence.v1+json"
FAILURE_TYPE = "application/vnd.smokehouse.failure.v1+json"
SBOM_TYPE = "application/vnd.cyclonedx+json"
_TITLES = {
    SBOM_TYPE: "sbom.cdx.json",
    EVIDENCE_TYPE: "evidence.json",
    FAILURE_TYPE: "failure.json",
}


def pushed_artifact(
    registry: Repository, image: Manifest, documents: Mapping[str, dict[str, Any]]
) -> Manifest:
    """Its files are pushed; the manifest is the caller's to tag. It is of its last file's type."""

    def pushed(kind: str, document: dict[str, Any]) -> dict[str, Any]:
        data = json.dumps(document, indent=1).encode()
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        registry.put_blob(digest, data)
        title = _TITLES.get(kind)
        named = {"annotations": {"org.opencontainers.image.title": title}} if title else {}
        return {"mediaType": kind, "digest": digest, "size": len(data), **named}

    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "artifactType": list(documents)[-1],
        "config": pushed("application/vnd.oci.empty.v1+json", {}),
        "layers": [pushed(kind, document) for kind, document in documents.items()],
        "subject": {"mediaType": image.media_type, "digest": image.digest, "size": len(image.data)},
    }
    return Manifest(json.dumps(manifest).encode(), MANIFEST_TYPE)


def file_of(registry: Repository, tag: str, kind: str) -> bytes | None:
    manifest = registry.manifest(tag)
    layers = json.loads(manifest.data).get("layers", ()) if manifest else ()
    return next(
        (registry.blob(each["digest"]) for each in layers if each["mediaType"] == kind), None
    )
