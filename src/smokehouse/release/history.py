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
from smokehouse.hardware.targets import OCI_ARCHES, X86
from smokehouse.oci.artifacts import file_of
from smokehouse.oci.registry import Repository
from smokehouse.reference import short_digest
from smokehouse.release.artifact import EVIDENCE_TYPE, SBOM_TYPE

RELEASE_TAG = re.compile(r"(?P<stack>.+)-(?P<day>\d{8})-(?P<digest>[0-9a-f]{12})")
EVIDENCE, WITHDRAWN = ".evidence", ".withdrawn"  # after a release's tag
RESTORED = ".at-"  # after a release's tag, and before the second at which it came back
CANDIDATE = "-candidate"  # after a stack's


def part_of(tag: str, arch: str) -> str:
    """In a release for both processors, what one image's evidence is named after."""
    return f"{tag}.{OCI_ARCHES[arch]}"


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

    def images_of(self, tag: str) -> dict[str, dict[str, Any]]:
        """The evidence of each of a release's images, by its processor."""
        evidence = self.evidence_of(tag)
        if "images" not in evidence:
            return {evidence.get("arch", X86): evidence}
        return {arch: self.evidence_of(part_of(tag, arch)) for arch in evidence["images"]}

    def sbom_of(self, tag: str, arch: str) -> dict[str, Any] | None:
        name = part_of(tag, arch) if part_of(tag, arch) + EVIDENCE in self._tags else tag
        data = file_of(self._registry, name + EVIDENCE, SBOM_TYPE)
        return json.loads(data) if data else None

    @cached_property
    def tags(self) -> list[str]:
        """Of its releases, finished or not. The oldest day comes first."""
        found = (RELEASE_TAG.fullmatch(tag.removesuffix(EVIDENCE)) for tag in self._tags)
        return sorted({each[0] for each in found if each and each["stack"] == self.stack})

    def tag_of(self, digest: str | None) -> str | None:
        """A digest keeps the tag of its first release."""
        return next((t for t in self.tags if digest and t.endswith(short_digest(digest))), None)

    @cached_property
    def serving(self) -> str | None:
        """The digest that the stack's own tag names."""
        return self._registry.digest_at(self.stack)

    @cached_property
    def candidate(self) -> str | None:
        return self._registry.digest_at(self.stack + CANDIDATE)

    @cached_property
    def releases(self) -> list[Entry]:
        """The newest first. The evidence has logs, so it is read only to order those of one day."""
        finished = (tag for tag in self.tags if tag + EVIDENCE in self._tags)
        days = {tag: date.fromisoformat(tag.rsplit("-", 2)[1]) for tag in finished}
        counts = Counter(days.values())

        def moment(tag: str) -> tuple[date, float]:
            is_alone = counts[days[tag]] == 1
            return days[tag], 0 if is_alone else self.evidence_of(tag)["time"].timestamp()

        newest_first = sorted(days, key=moment, reverse=True)
        return [Entry(tag, days[tag], self.is_withdrawn(tag)) for tag in newest_first]

    def is_withdrawn(self, tag: str) -> bool:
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
