"""Move tags in the registry, in an order that can be cut off anywhere and run again.

First the signatures and the evidence, then the tag that never moves, and last the stack's own tag.
So whatever the stack's tag names has all of the others. For an entry with both processors, these
tags name a list of its two images, and move only when each image has its own evidence.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from smokehouse.errors import BadInput, Unavailable, suggest
from smokehouse.hardware.targets import OCI_ARCHES
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.schema import Vulnerabilities
from smokehouse.matrix.stack import Stack
from smokehouse.oci.artifacts import Content, pushed_artifact
from smokehouse.oci.registry import EXEMPT_THE_TAGS, Manifest, Repository, joined
from smokehouse.reference import parse_reference, short_digest
from smokehouse.release import artifact, signing
from smokehouse.release.gate import Candidate, candidate_of
from smokehouse.release.history import (
    CANDIDATE,
    EVIDENCE,
    RELEASE_TAG,
    RESTORED,
    WITHDRAWN,
    History,
    part_of,
)
from smokehouse.release.scan import Scan, scan
from smokehouse.release.statements import evidence_of, evidence_of_list, provenance_of, sbom_of
from smokehouse.results import now
from smokehouse.results.builds import Build
from smokehouse.results.releases import Release, Status
from smokehouse.tools.cosign import Cosign

Writes = dict[str, Callable[[], Manifest]]  # by tag, in order


class _Pushed(NamedTuple):
    candidate: Candidate
    build: Build
    manifest: Manifest


def _with(release: Release, **changes: object) -> Release:
    return release.model_copy(update=changes)


def _mark_of_return(tag: str) -> str:
    """A registry does not tell when a tag was moved."""
    return f"{tag}{RESTORED}{now().timestamp():.0f}"


def said_of(stack: Stack, sentences: Iterable[str]) -> list[str]:
    """Where a release has two images, each sentence says which it is about."""
    return [f"{stack.arch}, {each}" if stack.shared_tag else each for each in sentences]


def entry_of_release(tag: str, entries: Sequence[list[Stack]]) -> list[Stack]:
    found = RELEASE_TAG.fullmatch(tag)
    for stacks in entries:
        if found and stacks[0].tag == found["stack"]:
            return stacks
    fix = "name a release's own tag, which is STACK-YYYYMMDD-DIGEST, or `previous`."
    raise BadInput(f"`{tag}` is no release of a selected stack.", fix)


class Publisher:
    def __init__(self, name: str, dry_run: bool, policy: Vulnerabilities | None = None) -> None:
        self.name, self.dry_run, self._policy = name, dry_run, policy
        self.registry = Repository(parse_reference(name))

    @cached_property
    def _tags(self) -> set[str]:
        return set(self.registry.tags())

    def exchange_failures(self, stack: Stack) -> None:
        if not self.dry_run:
            artifact.push_failures(stack, self.registry, self._tags)
        artifact.pull_failures(stack, self.registry, self._tags)

    def history(self, stack: str) -> History:
        return History(self.registry, stack, self._tags)

    def release(self, stacks: Sequence[Stack]) -> tuple[Release, list[Candidate]]:
        """`stacks` are those of one tag."""
        locks, trouble = list(map(current_lock, stacks)), None
        try:
            for stack in stacks:
                self.exchange_failures(stack)
        except Unavailable as error:  # What is known against it here still stands.
            trouble = error
        candidates = list(map(candidate_of, stacks, locks))
        return self._judge(candidates, trouble), candidates

    def _scan(self, candidate: Candidate) -> Scan:
        if not (candidate.build and self._policy):
            return Scan()
        return scan(sbom_of(candidate.lock, candidate.build), self._policy)

    def _judge(self, candidates: list[Candidate], trouble: Unavailable | None) -> Release:
        scans, reasons, notes = list(map(self._scan, candidates)), [], []
        for each, scanned in zip(candidates, scans, strict=True):
            reasons += said_of(each.stack, (*each.reasons(), *scanned.reasons))
            notes += said_of(each.stack, (*each.notes(), *scanned.notes))
        first = candidates[0]
        release = Release(
            stack=first.stack.tag,
            repository=self.name,
            status="refused",
            digest=first.build.digest if first.build and len(candidates) == 1 else None,
            reasons=tuple(reasons),
            is_broken=any(c.is_broken for c in candidates) or any(s.blocking for s in scans),
            notes=tuple(notes),
        )
        try:
            if trouble:
                raise trouble
            history = self.history(release.stack)
            serving, live = history.serving, history.tag_of(history.serving)
            release = _with(release, serving=serving, served_before=serving, live=live)
            release, images = self._pushed(release, candidates)
            if len(images) < len(candidates):
                return release
            whole = joined({each.candidate.stack.arch: each.manifest for each in images})
            tag = history.tag_of(whole.digest)
            withdrawn = whole.digest if tag and history.is_withdrawn(tag) else None
            release = _with(release, digest=whole.digest, withdrawn=withdrawn)
            tag = tag or f"{release.stack}-{today():%Y%m%d}-{short_digest(whole.digest)}"
            if not release.reasons:
                return self._admit(release, images, whole, tag)
            has_passed = all(each.passed_all_that_could_run for each in candidates)
            if has_passed and not any(scanned.reasons for scanned in scans):
                return self._admit_as_candidate(release, images, whole)
            return release
        except Unavailable as error:
            if release.reasons:
                return _with(release, reasons=(*release.reasons, error.message))
            return _cut_off(release, error, None, [])

    def _pushed(
        self, release: Release, candidates: list[Candidate]
    ) -> tuple[Release, list[_Pushed]]:
        images = []
        for each in candidates:
            if not each.build or each.is_outdated:
                continue
            if manifest := self.registry.manifest(each.build.digest):
                images.append(_Pushed(each, each.build, manifest))
            else:
                fix = f"Run `smokehouse build {each.stack.name} --push`."
                unpushed = f"{self.name} does not hold {each.build.digest}. {fix}"
                release = _with(release, reasons=(unpushed, *release.reasons))
        return release, images

    def _admit_as_candidate(
        self, release: Release, images: list[_Pushed], whole: Manifest
    ) -> Release:
        """It is not signed, and gets no tag of a release."""
        if self._objection(release, images):
            return release
        if not self.dry_run:
            self.registry.put_tag(release.stack + CANDIDATE, whole)
        return _with(release, candidate=release.stack + CANDIDATE)

    def _admit(self, release: Release, images: list[_Pushed], whole: Manifest, tag: str) -> Release:
        tagged, reason = self.registry.digest_at(tag), self._objection(release, images)
        if not reason and tagged not in (None, whole.digest):
            reason = f"the tag {tag} names another image, {tagged}, and is never moved."
        if reason:
            return _with(release, reasons=(reason,))
        candidates = [each.candidate for each in images]
        of_the_list = evidence_of_list(candidates, whole.digest, tag, release.notes)
        sboms = {build.digest: sbom_of(candidate.lock, build) for candidate, build, _ in images}
        if (sign := candidates[0].stack.sign) and not self.dry_run:
            if reason := Cosign(sign).why_it_cannot_sign():
                return _with(release, reasons=(f"it cannot be signed, since {reason}.",))
            sign_one = partial(signing.sign_release, Cosign(sign), self.registry, self.name)
            for candidate, build, manifest in images:
                said = {
                    signing.PROVENANCE: provenance_of(candidate, build),
                    signing.SBOM: sboms[build.digest],
                    signing.EVIDENCE: evidence_of(candidate, build, tag, release.notes, False),
                }
                sign_one(manifest, said)
            if len(images) > 1:
                self.registry.put_manifest(whole.digest, whole)  # cosign looks up what it signs.
                sign_one(whole, {signing.EVIDENCE: of_the_list})
        writes: Writes = {}
        for candidate, build, manifest in images:
            documents: dict[str, Content] = {
                artifact.SBOM_TYPE: sboms[build.digest],
                artifact.EVIDENCE_TYPE: evidence_of(candidate, build, tag, release.notes, True),
            }
            name = part_of(tag, candidate.stack.arch) if len(images) > 1 else tag
            writes |= self._evidence(name, manifest, documents)
        if len(images) > 1:
            writes |= self._evidence(tag, whole, {artifact.EVIDENCE_TYPE: of_the_list})
        if not tagged:
            writes[tag] = lambda: whole
        if release.serving != whole.digest:
            if tagged and release.live and self.history(release.stack).releases[0].tag != tag:
                writes[_mark_of_return(tag)] = lambda: whole
            writes[release.stack] = lambda: whole
        return self._write(_with(release, tag=tag), writes, "released")

    def _evidence(self, name: str, subject: Manifest, documents: Mapping[str, Content]) -> Writes:
        if self.registry.digest_at(name + EVIDENCE):
            return {}
        push = partial(pushed_artifact, self.registry, subject, documents, artifact.TITLES)
        return {name + EVIDENCE: push}

    def _withdrawn_twin(self, stack: str, images: list[_Pushed]) -> str | None:
        """One of the same files that was rolled back. Another BuildKit gives another digest."""
        for tag in (each for each in self.history(stack).tags if each + WITHDRAWN in self._tags):
            theirs = self.registry.images_at(tag + WITHDRAWN)
            are_same = [
                theirs[arch].config_digest == image.manifest.config_digest
                for image in images
                if (arch := image.candidate.stack.arch) in theirs
            ]
            if are_same and all(are_same):
                return tag
        return None

    def _objection(self, release: Release, images: list[_Pushed]) -> str | None:
        """A record can be edited, so each image itself must say the same."""
        for candidate, build, _ in images:
            config, wanted = self.registry.config_of(build.digest), OCI_ARCHES[candidate.stack.arch]
            labels = config.get("config", {}).get("Labels") or {}
            if labels.get("io.smokehouse.lock") != f"sha256:{candidate.lock.checksum}":
                return f"{build.digest} was not built from this stack's lock."
            if not labels.get("org.opencontainers.image.base.digest", "").startswith("sha256:"):
                return f"the base of {build.digest} was not named by digest."
            if config.get("architecture", wanted) != wanted:
                return f"{build.digest} is not an image for linux/{wanted}."
        if release.serving != release.digest and (
            old := self._withdrawn_twin(release.stack, images)
        ):
            return f"{old} was rolled back. To bring it back, run `smokehouse release --to {old}`."
        return None

    def roll_back(self, stack: str, tag: str) -> Release:
        history, image = self.history(stack), self.registry.manifest(tag)
        if not (
            image and tag.endswith(short_digest(image.digest)) and tag + EVIDENCE in self._tags
        ):
            others = set(history.tags) - {tag}
            fix = suggest(tag, others) if others else "there is none to go back to."
            raise BadInput(f"{tag} is not a release of {stack} in {self.name}.", fix)
        serving = self.registry.manifest(stack)
        release = Release(
            stack=stack,
            repository=self.name,
            status="unchanged",
            digest=image.digest,
            tag=tag,
            serving=serving.digest if serving else None,
            live=history.tag_of(serving.digest if serving else None),
        )
        writes: Writes = {}
        if release.serving != image.digest:
            # Without the mark, the next night would release the same digest again.
            if serving and release.live:
                writes[release.live + WITHDRAWN] = lambda: serving
            writes[_mark_of_return(tag)] = writes[stack] = lambda: image
        written = self._write(release, writes, "rolled-back")
        is_rolled_back = written.status == "rolled-back"
        return _with(written, withdrawn=release.serving) if is_rolled_back else written

    def _write(self, release: Release, writes: Writes, status: Status) -> Release:
        if self.dry_run or not writes:
            return _with(release, status="would-release" if writes else "unchanged")
        done: list[str] = []
        for tag, make in writes.items():
            try:
                self.registry.put_manifest(tag, manifest := make())
                if (found := self.registry.digest_at(tag)) != manifest.digest:
                    raise Unavailable(f"it was found to name {found}.", "see who else writes it.")
            except Unavailable as error:
                return _cut_off(release, error, tag, done)
            done.append(tag)
            self._tags.add(tag)
            if tag.endswith(EVIDENCE):
                with suppress(Unavailable):  # It is for other tools, and its tag may be immutable.
                    self.registry.list_as_referrer(manifest)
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
