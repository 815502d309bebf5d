"""What a registry says of one stack's releases: which one serves, since when, and the others."""

import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Any

from smokehouse.errors import BadInput, Unavailable
from smokehouse.oci.artifacts import file_of
from smokehouse.oci.registry import Repository
from smokehouse.reference import short_digest
from smokehouse.release.artifact import EVIDENCE_TYPE

RELEASE_TAG = re.compile(r"(?P<stack>.+)-(?P<day>\d{8})-(?P<digest>[0-9a-f]{12})")
EVIDENCE, WITHDRAWN = ".evidence", ".withdrawn"  # after a release's tag
RESTORED = ".at-"  # after a release's tag, and before the second at which it came back
CANDIDATE = "-candidate"  # after a stack's


@dataclass(frozen=True)
class Entry:
    tag: str
    day: date
    is_withdrawn: bool


class History:
    def __init__(self, registry: Repository, stack: str, tags: Collection[str]) -> None:
        self._registry, self.stack, self._tags = registry, stack, tags
        self._evidence: dict[str, dict[str, Any]] = {}

    def evidence_of(self, tag: str) -> dict[str, Any]:
        if tag not in self._evidence:
            try:
                data = file_of(self._registry, tag + EVIDENCE, EVIDENCE_TYPE) or b""
                self._evidence[tag] = evidence = dict(json.loads(data))
                evidence["time"] = datetime.fromisoformat(evidence["time"])
            except (ValueError, TypeError, KeyError):
                fix = "try again, and see who else writes to the registry."
                raise Unavailable(f"the evidence of {tag} cannot be read.", fix) from None
        return self._evidence[tag]

    def _digest_at(self, tag: str) -> str | None:
        return manifest.digest if (manifest := self._registry.manifest(tag)) else None

    @cached_property
    def serving(self) -> str | None:
        """The digest that the stack's own tag names."""
        return self._digest_at(self.stack)

    @cached_property
    def candidate(self) -> str | None:
        return self._digest_at(self.stack + CANDIDATE)

    @cached_property
    def releases(self) -> list[Entry]:
        """The newest first. The evidence has logs, so it is read only to order those of one day."""
        found = (RELEASE_TAG.fullmatch(tag) for tag in self._tags if tag + EVIDENCE in self._tags)
        days = {f[0]: date.fromisoformat(f["day"]) for f in found if f and f["stack"] == self.stack}
        counts = Counter(days.values())

        def moment(tag: str) -> tuple[date, float]:
            is_alone = counts[days[tag]] == 1
            return days[tag], 0 if is_alone else self.evidence_of(tag)["time"].timestamp()

        newest_first = sorted(days, key=moment, reverse=True)
        return [Entry(tag, days[tag], self._is_withdrawn(tag)) for tag in newest_first]

    def _is_withdrawn(self, tag: str) -> bool:
        """The mark stays on a release that was brought back."""
        return tag + WITHDRAWN in self._tags and not self._serves(tag)

    def _serves(self, tag: str) -> bool:
        return bool(self.serving and tag.endswith(short_digest(self.serving)))

    @property
    def live(self) -> Entry | None:
        return next((each for each in self.releases if self._serves(each.tag)), None)

    def live_since(self, tag: str) -> datetime:
        marks = (
            re.fullmatch(rf"{re.escape(tag + RESTORED)}(\d{{10}})", each) for each in self._tags
        )
        returns = (datetime.fromtimestamp(int(mark[1]), UTC) for mark in marks if mark)
        released: datetime = self.evidence_of(tag)["time"]
        return max([released, *returns])

    def previous(self) -> str:
        """The last release before the live one that was not withdrawn."""
        start = self.releases.index(self.live) + 1 if self.live else 0
        for entry in self.releases[start:]:
            if not entry.is_withdrawn:
                return entry.tag
        fix = f"see `smokehouse status {self.stack}`, and name a tag."
        raise BadInput(f"{self.stack} has no earlier release that was not withdrawn.", fix)
