"""With `sign` set, each result has a signature beside it, made where the result was."""

import functools
from pathlib import Path

from smokehouse.errors import BadInput
from smokehouse.files import replacing, scratch_folder, sha256_of, write_text
from smokehouse.matrix.schema import Sign
from smokehouse.progress import Progress
from smokehouse.tools.cosign import PRIVATE_KEY, Cosign


def bundle_of(result: Path) -> Path:
    return result.with_name(f"{result.name}.sigstore")


def sign_result(settings: Sign | None, result: Path) -> None:
    if settings and not Cosign(settings).why_it_cannot_sign():
        with replacing(bundle_of(result)) as draft:
            Cosign(settings).sign_file(result, draft)


def is_trusted(settings: Sign | None, result: Path) -> bool:
    if not settings:
        return True
    if not bundle_of(result).is_file():
        return False
    key = Path(settings.key)
    parts = (result, bundle_of(result), *([key] if key.is_file() else []))
    return _is_signed(settings, result, *map(sha256_of, parts))


@functools.cache
def _is_signed(settings: Sign, result: Path, *_checksums: str) -> bool:
    """One command reads a result many times."""
    return Cosign(settings).has_signed_file(result, bundle_of(result))


def check_signing(settings: Sign | None, progress: Progress) -> None:
    """Before the long work, so that a wrong key or password does not waste it."""
    if not settings:
        return
    if reason := Cosign(settings).why_it_cannot_sign():
        progress.note(f"These results will not be signed, and so earn no release: {reason}.")
    elif settings.key:
        with scratch_folder() as work:
            write_text(work / "trial", "trial")
            sign_result(settings, work / "trial")
            if not is_trusted(settings, work / "trial"):
                message = f"{PRIVATE_KEY} is not the private half of {settings.key}."
                raise BadInput(message, "give the key that belongs to it.")
