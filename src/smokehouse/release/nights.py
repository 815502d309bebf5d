"""What became of a stack on each of its last days at the gate."""

from collections.abc import Sequence
from datetime import UTC, date
from typing import NamedTuple

from smokehouse.release.history import RELEASE_TAG
from smokehouse.results.releases import Release

NIGHTS = 14


class Night(NamedTuple):
    day: str
    ending: str  # a release's status, or `withdrawn`, `candidate` or `blocked`


def _ending(release: Release) -> str:
    if release.status != "refused":
        return release.status
    return "blocked" if release.is_broken else "candidate" if release.candidate else "refused"


def nights_of(releases: Sequence[Release]) -> list[Night]:
    """The oldest first. A new runner has only tonight's record, and the tags that it names."""
    tags = (releases[-1].earlier if releases else None) or {}
    endings: dict[date, str] = {}
    for tag, is_withdrawn in tags.items():
        if found := RELEASE_TAG.fullmatch(tag):
            endings[date.fromisoformat(found["day"])] = "withdrawn" if is_withdrawn else "released"
    for release in releases:
        day = release.time.astimezone(UTC).date()
        if release.status == "unchanged":
            endings.setdefault(day, "unchanged")
        else:
            is_withdrawn = release.status == "released" and tags.get(release.tag or "", False)
            endings[day] = "withdrawn" if is_withdrawn else _ending(release)
    return [Night(str(day), endings[day]) for day in sorted(endings)[-NIGHTS:]]
