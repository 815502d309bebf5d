"""Artifacts beside an image in its registry: JSON files, with the image as their subject.

Failures are kept there, each under a tag that is written once, so that no machine forgets one.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from smokehouse.errors import Unavailable
from smokehouse.files import checksum_of, write_bytes
from smokehouse.matrix.stack import Stack
from smokehouse.oci.layout import MANIFEST_TYPE
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.reference import short_digest
from smokehouse.results import results_folder
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import Cell, cells_of

EVIDENCE_TYPE = "application/vnd.smokehouse.evidence.v1+json"
FAILURE_TYPE = "application/vnd.smokehouse.failure.v1+json"
SBOM_TYPE = "application/vnd.cyclonedx+json"
_TITLES = {
    SBOM_TYPE: "sbom.cdx.json",
    EVIDENCE_TYPE: "evidence.json",
    FAILURE_TYPE: "failure.json",
}
_TRY_AGAIN = "try again, and check what stands between this machine and the registry."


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
    digests = (layer["digest"] for layer in layers if layer["mediaType"] == kind)
    return next(map(registry.blob, digests), None)


def _tagged(stack: Stack) -> dict[str, tuple[Cell, str]]:
    """By its tag, each result's failures, and the digest of the image that they belong beside.

    The audit's are left out: it is judged anew whenever the matrix changes.
    """
    builds, tagged = builds_of(stack), {}
    for cell in (cell.failures_only() for cell in cells_of(stack)):
        if not (cell.image and any(check.rung != "audit" for check in cell.checks)):
            continue
        # One of unknown digest holds any image of its lock.
        of_its_lock = (build for build in builds if build.lock == cell.lock)
        image = cell.image if cell.image.digest else next(of_its_lock, None)
        if image and image.digest:
            # The same failure on another night has the same tag.
            failed = sorted((check.name, check.revision) for check in cell.checks)
            name = cell.image.digest or cell.image.id
            where = (cell.target, cell.virtual_card, cell.hardware, name)
            # A BuildKit that compresses otherwise gives another digest, and the same configuration.
            known_by = short_digest(image.config_digest or image.digest)
            tag = f"{stack.name}-{known_by}.failure-{checksum_of(failed, where)[:8]}"
            tagged[tag] = (cell, image.digest)
    return tagged


def push_failures(stack: Stack, registry: Repository, tags: Collection[str]) -> None:
    for tag, (cell, digest) in _tagged(stack).items():
        if tag not in tags and (image := registry.manifest(digest)):
            document = cell.model_dump(mode="json", exclude_none=True)
            registry.put_tag(tag, pushed_artifact(registry, image, {FAILURE_TYPE: document}))


def pull_failures(stack: Stack, registry: Repository, tags: Collection[str]) -> None:
    """Those of the images that were built here, and of the released one, join the results."""
    pattern = re.compile(rf"{re.escape(stack.name)}-([0-9a-f]{{12}})\.failure-(\w+)")
    failures = list(filter(None, map(pattern.fullmatch, tags)))
    built = [build.digest for build in builds_of(stack)[:1]]
    if not tags and any(map(registry.manifest, [stack.name, *built])):
        # A push always writes a tag, so the list is at fault, and it may hide a failure.
        raise Unavailable("the registry holds the image, and lists no tag.", _TRY_AGAIN)
    if not failures:
        return
    digests = {digest for build in builds_of(stack) for digest in build.digests}
    wanted = set(map(short_digest, digests.union(registry.image_at(stack.name) or ())))
    held = _tagged(stack)
    for found in (each for each in failures if each[1] in wanted and each[0] not in held):
        if not (data := file_of(registry, found[0], FAILURE_TYPE)):
            raise Unavailable(f"the registry lists {found[0]}, and does not give it.", _TRY_AGAIN)
        write_bytes(results_folder(stack) / f"failure-{found[1]}-{found[2]}.json", data)
