"""Move tags in the registry, in an order that can be cut off anywhere and run again.

First the signatures and the evidence, then the tag that never moves, and last the stack's own tag.
So whatever the stack's tag names has all of the others.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from smokehouse.errors import BadInput, Unavailable, suggest
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.schema import Vulnerabilities
from smokehouse.matrix.stack import Stack
from smokehouse.oci.artifacts import file_of, pushed_artifact
from smokehouse.oci.registry import EXEMPT_THE_TAGS, Manifest, Repository
from smokehouse.reference import parse_reference, short_digest
from smokehouse.release import artifact, statements
from smokehouse.release.gate import Candidate, candidate_of
from smokehouse.release.history import (
    CANDIDATE,
    EVIDENCE,
    RELEASE_TAG,
    RESTORED,
    WITHDRAWN,
    History,
)
from smokehouse.release.nights import NIGHTS
from smokehouse.release.scan import Scan, scan
from smokehouse.release.statements import (
    evidence_of,
    provenance_of,
    sbom_of,
    sign_release,
    versions_in,
)
from smokehouse.results import now
from smokehouse.results.builds import Build
from smokehouse.results.releases import Release, Status
from smokehouse.tools.cosign import Cosign

Writes = Mapping[str, Callable[[], Manifest]]  # by tag, in order


def _with(release: Release, **changes: object) -> Release:
    return release.model_copy(update=changes)


def _mark_of_return(tag: str) -> str:
    """A registry does not tell when a tag was moved."""
    return f"{tag}{RESTORED}{now().timestamp():.0f}"


def stack_of_release(tag: str, stacks: Sequence[Stack]) -> Stack:
    found = RELEASE_TAG.fullmatch(tag)
    for stack in stacks:
        if found and stack.name == found["stack"]:
            return stack
    fix = "name a release's own tag, which is STACK-YYYYMMDD-DIGEST, or `previous`."
    raise BadInput(f"`{tag}` is no release of a selected stack.", fix)


class Publisher:
    def __init__(self, name: str, dry_run: bool, policy: Vulnerabilities | None = None) -> None:
        self.name, self.dry_run, self._policy = name, dry_run, policy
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

    def exchange_failures(self, stack: Stack) -> None:
        if not self.dry_run:
            artifact.push_failures(stack, self._registry, self._tags)
        artifact.pull_failures(stack, self._registry, self._tags)

    def sbom_at(self, stack: str, digest: str | None) -> dict[str, Any] | None:
        """Of a release."""
        tag = self._releases.get((stack, short_digest(digest or "")))
        data = tag and file_of(self._registry, tag + EVIDENCE, artifact.SBOM_TYPE)
        return json.loads(data) if data else None

    def history(self, stack: str) -> History:
        return History(self._registry, stack, self._tags)

    def serving(self, stack: Stack) -> str | None:
        return self._digest_at(stack.name)

    def release(self, stack: Stack, lock: Lock) -> Release:
        trouble = None
        try:
            self.exchange_failures(stack)
        except Unavailable as error:  # What is known against it here still stands.
            trouble = error
        candidate = candidate_of(stack, lock)
        release, of_results = self._judge(candidate, trouble), set(candidate.reasons())
        others = tuple(reason for reason in release.reasons if reason not in of_results)
        return _with(release, other_reasons=others)

    def _judge(self, candidate: Candidate, trouble: Unavailable | None) -> Release:
        stack, lock, build = candidate.stack, candidate.lock, candidate.build
        scanned = scan(sbom_of(lock, build), self._policy) if build and self._policy else Scan()
        release = Release(
            stack=stack.name,
            repository=self.name,
            status="refused",
            digest=build.digest if build else None,
            reasons=(*candidate.reasons(), *scanned.reasons),
            is_broken=candidate.is_broken or bool(scanned.blocking),
            notes=(*candidate.notes(), *scanned.notes),
        )
        try:
            if trouble:
                raise trouble
            release = self._with_history(_with(release, serving=self.serving(stack)))
            if not build or candidate.is_outdated:
                return release
            if not (image := self._registry.manifest(build.digest)):
                fix = f"Run `smokehouse build {stack.name} --push`."
                unpushed = f"{self.name} does not hold {build.digest}. {fix}"
                return _with(release, reasons=(unpushed, *release.reasons))
            if not release.reasons:
                return self._admit(release, candidate, build, image)
            if candidate.passed_all_that_could_run and not scanned.reasons:
                return self._admit_as_candidate(release, candidate, image)
            return release
        except Unavailable as error:
            if release.reasons:
                return _with(release, reasons=(*release.reasons, error.message))
            return _cut_off(release, error, None, [])

    def _with_history(self, release: Release) -> Release:
        """For the report, which asks no registry."""
        sbom = self.sbom_at(release.stack, release.serving)
        contents = sbom and versions_in(sbom)
        previous = None if release.serving == release.digest else contents
        live, judged = (
            self._releases.get((release.stack, short_digest(digest or "")))
            for digest in (release.serving, release.digest)
        )
        is_withdrawn = judged != live and f"{judged}{WITHDRAWN}" in self._tags
        withdrawn = release.digest if is_withdrawn else release.withdrawn
        own = sorted(tag for (stack, _), tag in self._releases.items() if stack == release.stack)
        earlier = {tag: tag != live and tag + WITHDRAWN in self._tags for tag in own[-NIGHTS:]}
        known = {"contents": contents, "previous": previous, "live": live, "earlier": earlier}
        return _with(release, withdrawn=withdrawn, **known)

    def _tag_of(self, stack: str, digest: str) -> str:
        short = short_digest(digest)
        return self._releases.get((stack, short)) or f"{stack}-{today():%Y%m%d}-{short}"

    def _admit_as_candidate(
        self, release: Release, candidate: Candidate, image: Manifest
    ) -> Release:
        """It is not signed, and gets no tag of a release."""
        tag = self._tag_of(release.stack, image.digest)
        if self._objection(candidate, image.digest, tag, None, release.serving):
            return release
        if not self.dry_run:
            self._registry.put_tag(release.stack + CANDIDATE, image)
        return _with(release, candidate=release.stack + CANDIDATE)

    def _admit(
        self, release: Release, candidate: Candidate, build: Build, image: Manifest
    ) -> Release:
        stack, tag = release.stack, self._tag_of(release.stack, build.digest)
        tagged = self._digest_at(tag)
        if reason := self._objection(candidate, image.digest, tag, tagged, release.serving):
            return _with(release, reasons=(reason,))
        sbom = sbom_of(candidate.lock, build)
        evidence = partial(evidence_of, candidate, build, tag, release.notes)
        if candidate.stack.sign and not self.dry_run:
            cosign = Cosign(candidate.stack.sign)
            if reason := cosign.why_it_cannot_sign():
                return _with(release, reasons=(f"it cannot be signed, since {reason}.",))
            said = {
                statements.PROVENANCE: provenance_of(candidate, build),
                statements.SBOM: sbom,
                statements.EVIDENCE: evidence(with_logs=False),
            }
            sign_release(cosign, f"{self.name}@{build.digest}", said)
        writes: dict[str, Callable[[], Manifest]] = {}
        if not self._digest_at(tag + EVIDENCE):
            documents = {artifact.SBOM_TYPE: sbom, artifact.EVIDENCE_TYPE: evidence(with_logs=True)}
            writes[tag + EVIDENCE] = lambda: pushed_artifact(
                self._registry, image, documents, artifact.TITLES
            )
        if not tagged:
            writes[tag] = lambda: image
        if release.serving != image.digest:
            if tagged and release.live and self.history(stack).releases[0].tag != tag:
                writes[_mark_of_return(tag)] = lambda: image
            writes[stack] = lambda: image
        release = self._write(_with(release, tag=tag), writes, "released")
        is_released = release.status == "released"
        return _with(release, contents=versions_in(sbom)) if is_released else release

    def _withdrawn_twin(self, stack: str, digest: str) -> str | None:
        """One of the same files that was rolled back. Another BuildKit gives another digest."""
        marks = (tag for tag in self._tags if tag.endswith(WITHDRAWN))
        for tag in (mark.removesuffix(WITHDRAWN) for mark in marks):
            found = RELEASE_TAG.fullmatch(tag)
            if found and found["stack"] == stack:
                one, other = map(self._registry.image_at, (tag + WITHDRAWN, digest))
                if one and other and one.config_digest == other.config_digest:
                    return tag
        return None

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
        if serving != digest and (old := self._withdrawn_twin(candidate.stack.name, digest)):
            return f"{old} was rolled back. To bring it back, run `smokehouse release --to {old}`."
        return None

    def roll_back(self, stack: Stack, tag: str) -> Release:
        image = self._registry.manifest(tag)
        if not (
            image and tag.endswith(short_digest(image.digest)) and tag + EVIDENCE in self._tags
        ):
            own = {name for (owner, _), name in self._releases.items() if owner == stack.name}
            fix = suggest(tag, own - {tag}) if own - {tag} else "there is none to go back to."
            raise BadInput(f"{tag} is not a release of {stack.name} in {self.name}.", fix)
        serving = self._registry.manifest(stack.name)
        writes: dict[str, Callable[[], Manifest]] = {}
        if serving is None or serving.digest != image.digest:
            # Without the mark, the next night would release the same digest again.
            if serving and (
                leaving := self._releases.get((stack.name, short_digest(serving.digest)))
            ):
                writes[leaving + WITHDRAWN] = lambda: serving
            writes[_mark_of_return(tag)] = writes[stack.name] = lambda: image
        release = Release(
            stack=stack.name,
            repository=self.name,
            status="unchanged",
            digest=image.digest,
            tag=tag,
            serving=serving.digest if serving else None,
        )
        written = self._write(release, writes, "rolled-back")
        if written.status == "rolled-back":
            written = _with(written, withdrawn=release.serving)
        return self._with_history(written)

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
        return _with(release, status=status, serving=release.digest, live=release.tag)


def _cut_off(release: Release, error: Unavailable, writing: str | None, done: list[str]) -> Release:
    """A write may take effect though no answer comes."""
    is_in_doubt = writing == release.stack
    doing = f"writing the tag {writing}" if writing else "reading the registry"
    moved = "may or may not have moved" if is_in_doubt else "has not moved"
    state = f"Written before that: {', '.join(done) or 'no tag'}. The tag {release.stack} {moved}."
    reasons = (f"while {doing}, {error.message}", f"{state} Run the same command again to finish.")
    if error.fix == EXEMPT_THE_TAGS:
        reasons = (reasons[0], f"{state} To finish, {error.fix}")
    serving = None if is_in_doubt else release.serving
    return _with(release, status="interrupted", reasons=reasons, serving=serving)
