"""Move tags in the registry, in an order that can be cut off anywhere and run again.

First the evidence, then the tag that never moves, and last the stack's own tag. So whatever the
stack's tag names has both of the others.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from smokehouse.errors import BadInput, Unavailable, suggest
from smokehouse.lock.dates import today
from smokehouse.matrix.stack import Stack
from smokehouse.oci.registry import Manifest, Repository
from smokehouse.reference import parse_reference
from smokehouse.release.artifact import pushed_artifact
from smokehouse.release.gate import Candidate
from smokehouse.results.builds import Build
from smokehouse.results.releases import Release, Status

RELEASE_TAG = re.compile(r"(?P<stack>.+)-\d{8}-(?P<digest>[0-9a-f]{12})")
EVIDENCE, WITHDRAWN = ".evidence", ".withdrawn"  # after a release's tag

Writes = Mapping[str, Callable[[], Manifest]]  # by tag, in order


def _short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def _with(release: Release, **changes: object) -> Release:
    return release.model_copy(update=changes)


def stack_of_release(tag: str, stacks: Sequence[Stack]) -> Stack:
    found = RELEASE_TAG.fullmatch(tag)
    for stack in stacks:
        if found and stack.name == found["stack"]:
            return stack
    fix = "name a release's own tag, which is STACK-YYYYMMDD-DIGEST."
    raise BadInput(f"`{tag}` is no release of a selected stack.", fix)


class Publisher:
    def __init__(self, name: str, dry_run: bool) -> None:
        self.name, self.dry_run = name, dry_run
        self._registry = Repository(parse_reference(name))

    @cached_property
    def _tags(self) -> set[str]:
        return set(self._registry.tags())

    @cached_property
    def _releases(self) -> dict[tuple[str, str], str]:
        """By stack and short digest. A digest keeps the tag of its first release."""
        names = sorted((tag.removesuffix(EVIDENCE) for tag in self._tags), reverse=True)
        matches = filter(None, map(RELEASE_TAG.fullmatch, names))
        return {(found["stack"], found["digest"]): found[0] for found in matches}

    def _digest_at(self, tag: str) -> str | None:
        return manifest.digest if (manifest := self._registry.manifest(tag)) else None

    def release(self, candidate: Candidate) -> Release:
        release = Release(
            stack=candidate.stack.name,
            repository=self.name,
            status="refused",
            digest=candidate.build.digest if candidate.build else None,
            reasons=tuple(candidate.reasons()),
            is_broken=candidate.is_broken,
            notes=tuple(candidate.notes()),
        )
        try:
            release = _with(release, serving=self._digest_at(release.stack))
            if release.reasons or not candidate.build:
                return release
            return self._admit(release, candidate, candidate.build)
        except Unavailable as error:
            if release.reasons:
                return _with(release, reasons=(*release.reasons, error.message))
            return _cut_off(release, error, None, [])

    def _admit(self, release: Release, candidate: Candidate, build: Build) -> Release:
        stack, short = release.stack, _short(build.digest)
        if not (image := self._registry.manifest(build.digest)):
            fix = f"Run `smokehouse build {stack} --push`."
            return _with(release, reasons=(f"{self.name} does not hold {build.digest}. {fix}",))
        tag = self._releases.get((stack, short)) or f"{stack}-{today():%Y%m%d}-{short}"
        tagged = self._digest_at(tag)
        if reason := self._objection(candidate, image.digest, tag, tagged, release.serving):
            return _with(release, reasons=(reason,))
        writes: dict[str, Callable[[], Manifest]] = {}
        if not self._digest_at(tag + EVIDENCE):
            writes[tag + EVIDENCE] = lambda: pushed_artifact(
                self._registry, candidate, build, image, tag
            )
        if not tagged:
            writes[tag] = lambda: image
        if release.serving != image.digest:
            writes[stack] = lambda: image
        return self._write(_with(release, tag=tag), writes, "released")

    def _objection(
        self, candidate: Candidate, digest: str, tag: str, tagged: str | None, serving: str | None
    ) -> str | None:
        """A record can be edited, so the image itself must say the same."""
        labels = self._registry.config_of(digest).get("config", {}).get("Labels") or {}
        if labels.get("io.smokehouse.lock") != f"sha256:{candidate.lock.checksum}":
            return f"{digest} was not built from this stack's lock."
        if not labels.get("org.opencontainers.image.base.digest", "").startswith("sha256:"):
            return f"the base of {digest} was not named by digest."
        if tagged not in (None, digest):
            return f"the tag {tag} names another image, {tagged}, and is never moved."
        if serving != digest and tag + WITHDRAWN in self._tags:
            return f"{tag} was rolled back. To bring it back, run `smokehouse release --to {tag}`."
        return None

    def roll_back(self, stack: Stack, tag: str) -> Release:
        image = self._registry.manifest(tag)
        if not (image and tag.endswith(_short(image.digest)) and tag + EVIDENCE in self._tags):
            own = {name for (owner, _), name in self._releases.items() if owner == stack.name}
            fix = suggest(tag, own - {tag}) if own - {tag} else "there is none to go back to."
            raise BadInput(f"{tag} is not a release of {stack.name} in {self.name}.", fix)
        serving = self._registry.manifest(stack.name)
        writes: dict[str, Callable[[], Manifest]] = {}
        if serving is None or serving.digest != image.digest:
            # Without the mark, the next night would release the same digest again.
            if serving and (leaving := self._releases.get((stack.name, _short(serving.digest)))):
                writes[leaving + WITHDRAWN] = lambda: serving
            writes[stack.name] = lambda: image
        release = Release(
            stack=stack.name,
            repository=self.name,
            status="unchanged",
            digest=image.digest,
            tag=tag,
            serving=serving.digest if serving else None,
        )
        return self._write(release, writes, "rolled-back")

    def _write(self, release: Release, writes: Writes, status: Status) -> Release:
        if self.dry_run or not writes:
            return _with(release, status="would-release" if writes else "unchanged")
        done: list[str] = []
        for tag, make in writes.items():
            try:
                self._registry.put_manifest(tag, manifest := make())
                if (found := self._digest_at(tag)) != manifest.digest:
                    raise Unavailable(f"it was found to name {found}.", "see who else writes it.")
            except Unavailable as error:
                return _cut_off(release, error, tag, done)
            done.append(tag)
        return _with(release, status=status, serving=release.digest)


def _cut_off(release: Release, error: Unavailable, writing: str | None, done: list[str]) -> Release:
    """A write may take effect though no answer comes."""
    is_in_doubt = writing == release.stack
    doing = f"writing the tag {writing}" if writing else "reading the registry"
    moved = "may or may not have moved" if is_in_doubt else "has not moved"
    state = f"Written before that: {', '.join(done) or 'no tag'}. The tag {release.stack} {moved}."
    reasons = (f"while {doing}, {error.message}", f"{state} Run the same command again to finish.")
    serving = None if is_in_doubt else release.serving
    return _with(release, status="interrupted", reasons=reasons, serving=serving)
