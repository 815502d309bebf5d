"""Check a released image against its signer, with no matrix."""

import json
from dataclasses import dataclass
from typing import Any

from smokehouse.errors import BadInput, Broken
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.parallel import for_each
from smokehouse.progress import Progress
from smokehouse.reference import parse_reference
from smokehouse.release import statements
from smokehouse.release.history import RELEASE_TAG, WITHDRAWN
from smokehouse.tools.cosign import Cosign

_DO_NOT_RUN = "do not run it, and find out who put it there."
_PARALLEL = 4


@dataclass(frozen=True)
class Verified:
    image: str  # by digest
    signer: str
    stack: str
    tag: str
    builder: str
    commit: str | None
    lock: str
    components: int
    targets: dict[str, Any]
    notes: list[str]
    layers_checked: bool


def verify(name: str, cosign: Cosign, with_layers: bool, progress: Progress) -> Verified:
    """Raises Broken at the first mismatch."""
    reference = parse_reference(name)
    registry = Repository(reference)
    if not (manifest := registry.manifest(reference.digest or reference.tag or "latest")):
        raise BadInput(f"the registry has no {name}.", "correct the name.")
    repository = "/".join(filter(None, (reference.host, reference.repository)))
    image = f"{repository}@{manifest.digest}"
    try:
        cosign.verify_image(image)
        provenance = cosign.attested(image, statements.PROVENANCE)[-1]
        sbom = cosign.attested(image, statements.SBOM)[-1]
        evidence = max(cosign.attested(image, statements.EVIDENCE), key=lambda each: each["time"])
    except Broken as error:
        message = f"{image} is not a release signed by {cosign.signer}: {error.message}"
        raise Broken(message, _DO_NOT_RUN) from None
    parts = json.loads(manifest.data)
    _check_parts(registry, manifest, with_layers, progress)
    labels = json.loads(registry.blob(parts["config"]["digest"]))["config"].get("Labels") or {}
    lock = provenance["buildDefinition"]["externalParameters"]["lock"]
    for subject, one, other in (
        ("its evidence is for another digest", evidence["digest"], manifest.digest),
        (
            "its SBOM is for another digest",
            sbom["metadata"]["component"]["version"],
            manifest.digest,
        ),
        ("its provenance names another lock", lock, labels.get("io.smokehouse.lock")),
        ("its evidence names another lock", f"sha256:{evidence['build']['lock']}", lock),
    ):
        if one != other:
            raise Broken(f"{image}: {subject}, {one}.", _DO_NOT_RUN)
    notes = _check_tag(registry, reference.tag, evidence) + evidence["notes"]
    built_by = evidence["build"].get("built_by", {})
    return Verified(
        image=image,
        signer=cosign.signer,
        stack=evidence["stack"],
        tag=evidence["tag"],
        builder=provenance["runDetails"]["builder"]["id"],
        commit=built_by.get("commit"),
        lock=lock,
        components=len(sbom["components"]),
        targets=evidence["targets"],
        notes=notes,
        layers_checked=with_layers,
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

    with progress.step("Reading its layers", sum(part["size"] for part in parts)) as advance:
        for_each(parts, check, _PARALLEL, advance)


def _check_tag(registry: Repository, tag: str | None, evidence: dict[str, Any]) -> list[str]:
    """A signature is of a digest. Anyone who may push can move a tag to another signed image."""
    tags = registry.tags()
    stacks = {found["stack"] for found in filter(None, map(RELEASE_TAG.fullmatch, tags))}
    is_ours = tag and (tag in stacks or RELEASE_TAG.fullmatch(tag))
    if is_ours and tag not in (evidence["stack"], evidence["tag"]):
        raise Broken(f"the tag {tag} names the release {evidence['tag']}.", _DO_NOT_RUN)
    return ["it was once rolled back."] if evidence["tag"] + WITHDRAWN in tags else []
