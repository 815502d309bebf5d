"""The record of one stack's turn at the gate."""

import os
from typing import Literal

from pydantic import AwareDatetime, Field

from smokehouse.matrix.stack import Stack
from smokehouse.results import now, results_folder, unique_name
from smokehouse.stored import Stored

Status = Literal["released", "unchanged", "would-release", "rolled-back", "refused", "interrupted"]


class Release(Stored):
    stack: str
    repository: str
    status: Status
    digest: str | None = None  # what was judged
    tag: str | None = None  # the one that never moves
    serving: str | None = None  # where the stack's own tag points now, as far as is known
    served_before: str | None = Field(None, exclude=True)
    serving_list: str | None = None  # of both processors' images, if `serving` is one of those
    live: str | None = None  # the tag of that release
    earlier: dict[str, bool] | None = None  # the newest releases' tags: whether each was withdrawn
    withdrawn: str | None = None  # the digest of an image that was rolled back
    reasons: tuple[str, ...] = ()  # why not
    other_reasons: tuple[str, ...] = ()  # those of them that the results do not show
    is_broken: bool = False  # whether a reason is a failure, and not just a want of evidence
    notes: tuple[str, ...] = ()  # what was lowered, waived or overridden
    candidate: str | None = None  # the tag of an image that passed all that could run
    contents: dict[str, str] | None = None  # the versions in the image that serves now
    previous: dict[str, str] | None = None  # those in the release before the judged image
    time: AwareDatetime = Field(default_factory=now)


def save_release(stack: Stack, release: Release) -> None:
    release.write(results_folder(stack) / unique_name("release", release.time))


def releases_of(stack: Stack) -> list[Release]:
    """The oldest first."""
    paths = sorted(results_folder(stack).glob("release-*.json"), key=os.path.getmtime)
    releases = [Release.read(path, "delete the file.") for path in paths]
    return sorted(releases, key=lambda release: release.time)
