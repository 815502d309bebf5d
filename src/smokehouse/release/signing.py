"""Sign a release in its registry, and read what its signer has said of it."""

import json
from collections.abc import Iterator
from typing import Any

from smokehouse.errors import Unavailable
from smokehouse.oci.artifacts import file_of, pushed_artifact
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.reference import short_digest
from smokehouse.tools.cosign import Cosign

SIGNATURE = "https://sigstore.dev/cosign/sign/v1"
PROVENANCE, SBOM = "https://slsa.dev/provenance/v1", "https://cyclonedx.org/bom"
EVIDENCE = "urn:smokehouse:evidence:v1"
_ELSEWHERE = "urn:smokehouse:statements:v1"  # It has only the digest of the other statements.
_STATEMENTS_TYPE = "application/vnd.smokehouse.statements.v1+json"
_BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle"

Statements = dict[str, dict[str, Any]]  # by their kind


def _bundles(registry: Repository, digest: str) -> Iterator[bytes]:
    for referrer in registry.referrers(digest):
        if not (manifest := registry.manifest(referrer["digest"])):
            continue  # A tag's list outlives what was deleted.
        for layer in json.loads(manifest.data).get("layers", ()):
            if layer["mediaType"].startswith(_BUNDLE_TYPE):
                yield registry.blob(layer["digest"])


def signed_of(cosign: Cosign, registry: Repository, digest: str) -> dict[str, list[Any]]:
    """By kind, all that the signer has said of a digest. A registry's fault is raised as one."""
    said: dict[str, list[Any]] = {}
    for bundle in _bundles(registry, digest):
        if statement := cosign.statement_in(bundle, digest):
            said.setdefault(statement["predicateType"], []).append(statement.get("predicate"))
    for pointer in said.pop(_ELSEWHERE, ()):
        if not (data := file_of(registry, pointer["artifact"], _STATEMENTS_TYPE)):
            message = f"the registry lacks {pointer['artifact']}, which has the signed statements."
            raise Unavailable(message, "let it keep the tags that begin with `statements-`.")
        for kind, predicate in json.loads(data).items():
            said.setdefault(kind, []).append(predicate)
    return said


def sign_release(
    cosign: Cosign, registry: Repository, name: str, image: Manifest, statements: Statements
) -> None:
    """The signature comes last, so an image that has one has all. It is made once."""
    if SIGNATURE in signed_of(cosign, registry, image.digest):
        return
    if cosign.uses_public_log:  # cosign sends it whatever is attested.
        artifact = pushed_artifact(registry, image, {_STATEMENTS_TYPE: statements}, {})
        registry.put_tag(f"statements-{short_digest(artifact.digest)}", artifact)
        statements = {_ELSEWHERE: {"artifact": artifact.digest}}
    for kind, predicate in statements.items():
        cosign.attest(f"{name}@{image.digest}", kind, predicate)
    cosign.sign_image(f"{name}@{image.digest}")
    if SIGNATURE not in signed_of(cosign, registry, image.digest):
        message = f"the new signature of {image.digest} is not one of {cosign.signer}."
        raise Unavailable(message, "check `sign` in the matrix against who signs.")
