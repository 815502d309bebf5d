"""A turn at the gate as one image's record has it. The report reads that, and asks no registry."""

from contextlib import suppress
from functools import cache
from typing import Any

from smokehouse.errors import Unavailable
from smokehouse.matrix.stack import Stack
from smokehouse.release.gate import Candidate
from smokehouse.release.history import History
from smokehouse.release.nights import NIGHTS
from smokehouse.release.publish import Publisher, said_of
from smokehouse.release.statements import sbom_of, versions_in
from smokehouse.results.releases import Release


def record_of(
    release: Release,
    stack: Stack,
    candidate: Candidate | None,
    publisher: Publisher,
) -> Release:
    """Its digests are those of this stack's own image. A rollback has no `candidate`."""
    build = candidate and candidate.build
    own: dict[str, Any] = {"stack": stack.name}
    if candidate:
        of_results = said_of(stack, candidate.reasons())
        own["other_reasons"] = tuple(each for each in release.reasons if each not in of_results)
        own["digest"] = build.digest if build else None
    if candidate and build and release.status == "released":
        own["contents"] = versions_in(sbom_of(candidate.lock, build))

    @cache
    def image_in(name: str | None) -> str | None:
        image = publisher.registry.images_at(name).get(stack.arch) if name else None
        return image.digest if image else None

    with suppress(Unavailable):  # The release has said what the registry did.
        history = publisher.history(stack.tag)
        own["earlier"] = {tag: history.is_withdrawn(tag) for tag in history.tags[-NIGHTS:]}
        serving, withdrawn = image_in(release.serving), image_in(release.withdrawn)
        own["serving"], own["withdrawn"] = serving, None if withdrawn == serving else withdrawn
        own["serving_list"] = release.serving if serving not in (None, release.serving) else None
        if not candidate:
            own["digest"] = image_in(release.digest)
        if serving and "contents" not in own:
            own["contents"] = _versions(history, release.serving, stack)
        if release.served_before != release.digest and image_in(release.served_before):
            own["previous"] = _versions(history, release.served_before, stack)
    return release.model_copy(update=own)


def _versions(history: History, digest: str | None, stack: Stack) -> dict[str, str] | None:
    tag = history.tag_of(digest)
    sbom = history.sbom_of(tag, stack.arch) if tag else None
    return versions_in(sbom) if sbom else None
