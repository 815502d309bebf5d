"""Failures live in the registry beside their image, so that no later night or machine forgets one.

Each has a tag of its own, which is written once.
"""

import re
from collections.abc import Collection

from smokehouse.files import checksum_of, write_bytes
from smokehouse.matrix.stack import Stack
from smokehouse.oci.registry import Repository
from smokehouse.reference import short_digest
from smokehouse.release.artifact import FAILURE_TYPE, file_of, pushed_artifact
from smokehouse.results import results_folder
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import Cell, cells_of


def _tag_of(cell: Cell, digest: str) -> str:
    """The same failure on another night has the same tag."""
    failed = sorted((check.name, check.revision) for check in cell.checks)
    kind = checksum_of(cell.target, failed, cell.virtual_card, cell.hardware)[:8]
    return f"{cell.stack}-{short_digest(digest)}.failure-{kind}"


def push_failures(stack: Stack, registry: Repository, tags: Collection[str]) -> None:
    """The audit's are left out: it is judged anew whenever the matrix changes."""
    known = set(tags)
    for cell in (cell.failures_only() for cell in cells_of(stack)):
        image = cell.image
        if not (image and image.digest and any(check.rung != "audit" for check in cell.checks)):
            continue
        # A BuildKit that compresses otherwise gives another digest, and the same configuration.
        tag = _tag_of(cell, image.config_digest or image.digest)
        if tag not in known and (manifest := registry.manifest(image.digest)):
            document = cell.model_dump(mode="json", exclude_none=True)
            registry.put_manifest(
                tag, pushed_artifact(registry, manifest, {FAILURE_TYPE: document})
            )
            known.add(tag)


def pull_failures(stack: Stack, registry: Repository, tags: Collection[str]) -> None:
    """Those of the images that were built here, and of the released one, join the results."""
    pattern = re.compile(rf"{re.escape(stack.name)}-([0-9a-f]{{12}})\.failure-\w+")
    if not (failures := list(filter(None, map(pattern.fullmatch, tags)))):
        return
    digests = {digest for build in builds_of(stack) for digest in build.digests}
    digests.update(registry.image_at(stack.name) or ())
    held = {
        _tag_of(cell.failures_only(), cell.image.config_digest or cell.image.digest)
        for cell in cells_of(stack)
        if cell.image and cell.image.digest
    }
    for found in failures:
        is_wanted = found[1] in map(short_digest, digests) and found[0] not in held
        if is_wanted and (data := file_of(registry, found[0], FAILURE_TYPE)):
            write_bytes(results_folder(stack) / f"failure-{found[1]}-{found[0][-8:]}.json", data)
