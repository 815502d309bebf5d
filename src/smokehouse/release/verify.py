"""Check a released image against its signer, with no matrix."""

import json
from dataclasses import dataclass
from typing import Any

from smokehouse.errors import BadInput, Broken
from smokehouse.hardware.targets import X86
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.parallel import for_each
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.release.history import RELEASE_TAG, WITHDRAWN
from smokehouse.release.signing import EVIDENCE, PROVENANCE, SBOM, SIGNATURE, Statements, signed_of
from smokehouse.tools.cosign import Cosign

_DO_NOT_RUN = "do not run it, and find out who put it there."
_PARALLEL = 4


@dataclass(frozen=True)
class VerifiedImage:
    arch: str
    builder: str
    commit: str | None
    lock: str
    components: int
    targets: dict[str, Any]


@dataclass(frozen=True)
class Verified:
    image: str  # by digest
    signer: str
    stack: str
    tag: str
    notes: list[str]
    layers_checked: bool
    images: list[VerifiedImage]  # one for each processor


def verify(name: str, cosign: Cosign, with_layers: bool, progress: Progress) -> Verified:
    """Raises Broken at the first mismatch."""
    reference = parse_reference(name)
    registry = Repository(reference)
    if not (manifest := registry.manifest(reference.version)):
        raise BadInput(f"the registry has no {name}.", "correct the name.")

    def statements_of(digest: str, *kinds: str) -> Statements:
        said = signed_of(cosign, registry, digest)
        if not {SIGNATURE, EVIDENCE, *kinds} <= said.keys():
            message = f"{reference.name}@{digest} is not a release signed by {cosign.signer}."
            raise Broken(message, _DO_NOT_RUN)
        evidence = max(said[EVIDENCE], key=lambda each: each["time"])
        _require_same(digest, "its evidence is for another digest", evidence["digest"], digest)
        return {kind: said[kind][-1] for kind in kinds} | {EVIDENCE: evidence}

    listed = [entry["digest"] for entry in json.loads(manifest.data).get("manifests", ())]
    digests = listed or [manifest.digest]
    evidence = statements_of(manifest.digest)[EVIDENCE] if listed else None
    images = []
    for digest in digests:
        said = statements_of(digest, PROVENANCE, SBOM)
        evidence = evidence or said[EVIDENCE]
        images.append(_verified_image(registry, digest, said, with_layers, progress))
    assert evidence
    return Verified(
        image=f"{reference.name}@{manifest.digest}",
        signer=cosign.signer,
        stack=evidence["stack"],
        tag=evidence["tag"],
        notes=_check_tag(registry, reference.tag, evidence) + evidence["notes"],
        layers_checked=with_layers,
        images=images,
    )


def _require_same(digest: str, complaint: str, said: object, found: object) -> None:
    if said != found:
        raise Broken(f"{digest}: {complaint}, {said}.", _DO_NOT_RUN)


def _verified_image(
    registry: Repository, digest: str, said: Statements, with_layers: bool, progress: Progress
) -> VerifiedImage:
    if not (manifest := registry.manifest(digest)):
        raise Broken(f"the registry lacks {digest}, which the release lists.", _DO_NOT_RUN)
    _check_parts(registry, manifest, with_layers, progress)
    config = json.loads(registry.blob(json.loads(manifest.data)["config"]["digest"]))
    labels, build = config["config"].get("Labels") or {}, said[EVIDENCE]["build"]
    lock = said[PROVENANCE]["buildDefinition"]["externalParameters"]["lock"]
    described = said[SBOM]["metadata"]["component"]["version"]
    _require_same(digest, "its SBOM is for another digest", described, digest)
    _require_same(
        digest, "its provenance names another lock", lock, labels.get("io.smokehouse.lock")
    )
    _require_same(digest, "its evidence names another lock", f"sha256:{build['lock']}", lock)
    return VerifiedImage(
        arch=said[EVIDENCE].get("arch", X86),
        builder=said[PROVENANCE]["runDetails"]["builder"]["id"],
        commit=build.get("built_by", {}).get("commit"),
        lock=lock,
        components=len(said[SBOM]["components"]),
        targets=said[EVIDENCE]["targets"],
    )


def _check_parts(
    registry: Repository, manifest: Manifest, with_layers: bool, progress: Progress
) -> None:
    """The signature covers their digests, and a registry may serve other bytes under them."""
    document = json.loads(manifest.data)
    parts = [document["config"], *(document["layers"] if with_layers else ())]

    def check(part: dict[str, Any], advance: Any) -> None:
        if not registry.holds_intact(part["digest"], advance):
            raise Broken(f"the registry has other bytes for {part['digest']}.", _DO_NOT_RUN)

    title = "Reading its layers" if with_layers else "Reading its configuration"
    with progress.step(title, sum(part["size"] for part in parts)) as advance:
        for_each(parts, check, _PARALLEL, advance)


def _check_tag(registry: Repository, tag: str | None, evidence: dict[str, Any]) -> list[str]:
    """A signature is of a digest. Anyone who may push can move a tag to another signed image."""
    tags = registry.tags()
    stacks = {found["stack"] for found in filter(None, map(RELEASE_TAG.fullmatch, tags))}
    is_ours = tag and (tag in stacks or RELEASE_TAG.fullmatch(tag))
    if is_ours and tag not in (evidence["stack"], evidence["tag"]):
        raise Broken(f"the tag {tag} names the release {evidence['tag']}.", _DO_NOT_RUN)
    return ["it was once rolled back."] if evidence["tag"] + WITHDRAWN in tags else []
