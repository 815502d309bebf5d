"""Failures live in the registry beside their image, so that no later night or machine forgets one.

Each has a tag of its own, which is written once.
"""

import re
from collections.abc import Collection

from smokehouse.errors import Unavailable
from smokehouse.files import checksum_of, write_bytes
from smokehouse.matrix.stack import Stack
from smokehouse.oci.registry import Repository
from smokehouse.reference import short_digest
from smokehouse.release.artifact import FAILURE_TYPE, file_of, pushed_artifact
from smokehouse.results import results_folder
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import Cell, cells_of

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
        image = (
            cell.image
            if cell.image.digest
            else next((b for b in builds if b.lock == cell.lock), None)
        )
        if image and image.digest:
            # The same failure on another night has the same tag.
            failed = sorted((check.name, check.revision) for check in cell.checks)
            where = (
                cell.target,
                cell.virtual_card,
                cell.hardware,
                cell.image.digest or cell.image.id,
            )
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
