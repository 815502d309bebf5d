"""What a release keeps beside an image in its registry.

Failures are kept there, each under a tag that is written once, so that no machine forgets one.
"""

import re
from collections.abc import Collection

from smokehouse.errors import Unavailable
from smokehouse.files import checksum_of, write_bytes
from smokehouse.matrix.stack import Stack
from smokehouse.oci.artifacts import file_of, pushed_artifact
from smokehouse.oci.registry import Repository
from smokehouse.reference import short_digest
from smokehouse.results import results_folder
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import Cell, cells_of

EVIDENCE_TYPE = "application/vnd.smokehouse.evidence.v1+json"
FAILURE_TYPE = "application/vnd.smokehouse.failure.v1+json"
SBOM_TYPE = "application/vnd.cyclonedx+json"
TITLES = {
    SBOM_TYPE: "sbom.cdx.json",
    EVIDENCE_TYPE: "evidence.json",
    FAILURE_TYPE: "failure.json",
}
_TRY_AGAIN = "try again, and check what stands between this machine and the registry."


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
            artifact = pushed_artifact(registry, image, {FAILURE_TYPE: document}, TITLES)
            registry.put_tag(tag, artifact)


def pull_failures(stack: Stack, registry: Repository, tags: Collection[str]) -> None:
    """Those of the images that were built here, and of the released one, join the results."""
    pattern = re.compile(rf"{re.escape(stack.name)}-([0-9a-f]{{12}})\.failure-(\w+)")
    failures = list(filter(None, map(pattern.fullmatch, tags)))
    built = [build.digest for build in builds_of(stack)[:1]]
    if not tags and any(map(registry.digest_at, [stack.tag, *built])):
        # A push always writes a tag, so the list is at fault, and it may hide a failure.
        raise Unavailable("the registry holds the image, and lists no tag.", _TRY_AGAIN)
    if not failures:
        return
    digests = {digest for build in builds_of(stack) for digest in build.digests}
    wanted = set(map(short_digest, digests.union(registry.image_at(stack.tag, stack.arch) or ())))
    held = _tagged(stack)
    for found in (each for each in failures if each[1] in wanted and each[0] not in held):
        if not (data := file_of(registry, found[0], FAILURE_TYPE)):
            raise Unavailable(f"the registry lists {found[0]}, and does not give it.", _TRY_AGAIN)
        write_bytes(results_folder(stack) / f"failure-{found[1]}-{found[2]}.json", data)
