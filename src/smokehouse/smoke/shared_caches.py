"""Compiler caches in the registry, beside their image, so that any runner starts warm.

A cache is an artifact with an archive, a statement of what that archive is for, and the signature
of the statement. It holds code that the probes run, so with `sign` no other is taken.
"""

import gzip
import json
import re
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from smokehouse.errors import Unavailable
from smokehouse.files import scratch_folder, sha256_of, write_bytes, write_text
from smokehouse.matrix.schema import Sign
from smokehouse.oci.artifacts import file_of, pushed_artifact
from smokehouse.oci.registry import Repository
from smokehouse.progress import Progress, human_size
from smokehouse.reference import short_digest
from smokehouse.results.signatures import bundle_of, is_trusted, sign_result

_ARCHIVE = "application/vnd.smokehouse.compiled.v1.tar+gzip"
_STATEMENT = "application/vnd.smokehouse.compiled.v1+json"
_SIGNATURE = "application/vnd.smokehouse.compiled.signature.v1+json"
_TITLES = {_ARCHIVE: "cache.tar.gz", _STATEMENT: "cache.json", _SIGNATURE: "cache.json.sigstore"}
# In a probe's home. The rest of it has your models' own files, which stay on this machine.
_OF_COMPILERS = (
    *(".cache", ".humming", ".tensorrt_llm", ".tilelang", ".triton", "inductor", "tvm-ffi", "vllm"),
    *("card-", "executor-", "lazy-"),
)


@dataclass(frozen=True)
class Entry:
    """One target's cache."""

    target: str
    key: str  # a checksum of the image, the card and the card's code
    asked: str  # a checksum of what the matrix asks. A cache for other models is still of use.
    archive: Path  # on this machine


@dataclass
class SharedCaches:
    """They only save time, so a registry that fails is mentioned, and costs no result."""

    registry: Repository
    digest: str  # of the image
    sign: Sign | None
    progress: Progress

    @cached_property
    def _tags(self) -> list[str]:
        return self.registry.tags()

    def _prefix(self, entry: Entry) -> str:
        return f"compiled-{short_digest(self.digest)}-{entry.target}-{entry.key[:12]}"

    def _offered(self, entry: Entry) -> list[tuple[bool, int, str]]:
        """The best first. Each is whether it is for the same question, its checks, and its tag."""
        pattern = re.compile(rf"{self._prefix(entry)}-(\w+)-(\d+)")
        found = filter(None, map(pattern.fullmatch, self._tags))
        return sorted(((f[1] == entry.asked[:8], int(f[2]), f[0]) for f in found), reverse=True)

    def _archive_at(self, tag: str, entry: Entry) -> str | None:
        """Its digest, if it may be trusted. A signed one could have been put under another tag."""
        with scratch_folder() as work:
            statement = work / "statement.json"
            for kind, path in ((_STATEMENT, statement), (_SIGNATURE, bundle_of(statement))):
                write_bytes(path, file_of(self.registry, tag, kind) or b"{}")
            said = json.loads(statement.read_bytes())
            if said.get("key") == entry.key and is_trusted(self.sign, statement):
                return str(said["archive"])
        return None

    def fetch(self, entries: Sequence[Entry]) -> None:
        """Those that this machine lacks."""
        try:
            for entry in (each for each in entries if not each.archive.exists()):
                for *_, tag in self._offered(entry):
                    if digest := self._archive_at(tag, entry):
                        self.registry.download_blob(digest, entry.archive)
                        self.progress.note(f"{entry.target} starts with the compiler cache {tag}.")
                        break
                    self.progress.note(f"{tag} is not signed for this image, and is left alone.")
        except (Unavailable, ValueError) as error:
            self.progress.note(f"No compiler cache is fetched, since {_reason(error)}")

    def push(self, entry: Entry, checks: int) -> None:
        """Unless the registry has one from a run in which as many checks ended."""
        try:
            for is_for_the_same, count, tag in self._offered(entry):
                if is_for_the_same and count >= checks and self._archive_at(tag, entry):
                    return
            self._push(entry, f"{self._prefix(entry)}-{entry.asked[:8]}-{checks}")
        except (Unavailable, ValueError) as error:
            self.progress.note(f"{entry.target}'s cache is not pushed, since {_reason(error)}")

    def _push(self, entry: Entry, tag: str) -> None:
        if not (image := self.registry.manifest(self.digest)):
            raise Unavailable("the registry lacks the image.", "run `smokehouse build --push`.")
        with scratch_folder() as work:
            archive, statement = work / "archive", work / "statement.json"
            _copy_compiled(entry.archive, archive)
            said = {"key": entry.key, "archive": f"sha256:{sha256_of(archive)}"}
            write_text(statement, json.dumps(said))
            sign_result(self.sign, statement)
            if not is_trusted(self.sign, statement):
                raise Unavailable("this machine cannot sign it.", "give it the key.")
            files = {_ARCHIVE: archive, _SIGNATURE: bundle_of(statement), _STATEMENT: statement}
            files = {kind: path for kind, path in files.items() if path.exists()}
            self.registry.put_tag(tag, pushed_artifact(self.registry, image, files, _TITLES))
            self.progress.note(f"Pushed {tag} ({human_size(archive.stat().st_size)}).")


def _reason(error: Exception) -> str:
    return error.message if isinstance(error, Unavailable) else f"one is damaged: {error}"


def _copy_compiled(home: Path, output: Path) -> None:
    with (
        tarfile.open(home) as source,
        gzip.open(output, "wb", compresslevel=3) as packed,
        tarfile.open(fileobj=packed, mode="w") as copy,
    ):
        for member in source:
            if member.name.removeprefix("./").startswith(_OF_COMPILERS):
                copy.addfile(member, source.extractfile(member) if member.isfile() else None)
