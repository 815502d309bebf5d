"""Signing and verifying, all of it done by cosign 3."""

import base64
import functools
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smokehouse import actions
from smokehouse.errors import BadInput, Unavailable, tail
from smokehouse.files import scratch_folder, write_bytes, write_text
from smokehouse.matrix.schema import Sign
from smokehouse.oci.trust import authority_folders
from smokehouse.parallel import run_child
from smokehouse.reference import parse_reference
from smokehouse.tools import program

PRIVATE_KEY = "SMOKEHOUSE_SIGNING_KEY"
_PEM = b"BEGIN PUBLIC KEY"
_BUNDLE_FIELDS = {"mediaType", "verificationMaterial", "messageSignature", "dsseEnvelope"}


@functools.cache
def _checked(path: str) -> str:
    """An earlier one would refuse our flags, and so seem to refuse every signature."""
    found = re.search(r'"gitVersion":\s*"v?(\d+)', run_child(path, "version", "--json").stdout)
    if not found or int(found[1]) < 3:
        raise Unavailable(f"{path} is not cosign 3 or later.", "upgrade it, or take it off PATH.")
    return path


def _is_in_sigstore_s_format(bundle: Path) -> bool:
    """cosign reads any other in its older format, where a key in the file overrules `--key`."""
    try:
        fields = json.loads(bundle.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and fields.keys() <= _BUNDLE_FIELDS


def _is_dated_apart(bundle: Path) -> bool:
    """Rekor's second version dates no entry. cosign 3.0.4 must be told to take the timestamp."""
    with suppress(ValueError, LookupError, TypeError):
        entries = json.loads(bundle.read_bytes())["verificationMaterial"]["tlogEntries"]
        return not any("integratedTime" in entry for entry in entries)
    return False


@dataclass(frozen=True)
class Cosign:
    settings: Sign

    @property
    def identity(self) -> str | None:
        named = self.settings.identity
        return actions.workflow_identity() if named.lower() == "workflow" else named

    @property
    def signer(self) -> str:
        return self.identity or f"the key {self.settings.key.rpartition('/')[2]}"

    @property
    def uses_public_log(self) -> bool:
        return not self.settings.key

    def _private_key(self) -> str | None:
        given = os.environ.get(PRIVATE_KEY, "")
        if "PRIVATE KEY" in given:
            return f"env://{PRIVATE_KEY}"
        return given or (self.settings.key if "://" in self.settings.key else None)

    def why_it_cannot_sign(self) -> str | None:
        if self.settings.key:
            return None if self._private_key() else f"{PRIVATE_KEY} is not set"
        if os.environ.keys() & {"ACTIONS_ID_TOKEN_REQUEST_URL", "SIGSTORE_ID_TOKEN"}:
            return None
        return "this is not a workflow's job with the permission `id-token: write`"

    def _for_signing(self) -> list[str]:
        if not self.settings.key:
            return ["--yes"]
        # A key's owner may not want each digest in the public log.
        private = ["--use-signing-config=false", "--tlog-upload=false"]
        return ["--yes", f"--key={self._private_key()}", *private]

    def for_verifying(self) -> list[str]:
        if not (key := self.settings.key):
            issuer = f"--certificate-oidc-issuer={self.settings.issuer}"
            return [f"--certificate-identity={self.identity}", issuer]
        if "://" not in key and not (Path(key).is_file() and _PEM in Path(key).read_bytes()):
            fix = "name the cosign.pub that `cosign generate-key-pair` wrote."
            raise BadInput(f"there is no public key {key}.", fix)
        return [f"--key={key}", "--insecure-ignore-tlog"]

    def _run(self, *arguments: object, image: str | None = None) -> str:
        environment = {"COSIGN_PASSWORD": "", **os.environ}  # Unset, it would ask for one.
        if image and (folders := authority_folders(parse_reference(image).host or "")):
            usual = environment.get("SSL_CERT_DIR", "/etc/ssl/certs")
            environment["SSL_CERT_DIR"] = os.pathsep.join([*map(str, folders), usual])
        command = [_checked(program("cosign")), *map(str, arguments), *filter(None, [image])]
        done = run_child(*command, env=environment)
        if not done.returncode:
            return done.stdout
        said = done.stderr.rpartition("error during command execution:")[2]
        message = f"cosign {arguments[0]} says:\n{tail(said, 5)}"
        raise Unavailable(message, f"check {PRIVATE_KEY}, COSIGN_PASSWORD and the network.")

    def _accepts(self, command: str, bundle: Path, *arguments: object) -> bool:
        """cosign fails alike when a signature is bad, and when it cannot look.

        So it is given files, and asks no registry. What else it needs is then tried by itself.
        """
        _checked(program("cosign"))
        whole = (command, *self.for_verifying(), f"--bundle={bundle}", *arguments)
        if not _is_in_sigstore_s_format(bundle):
            return False
        if self.uses_public_log and _is_dated_apart(bundle):
            whole = (*whole, "--use-signed-timestamps")
        with suppress(Unavailable):
            self._run(*whole)
            return True
        if "://" in self.settings.key:
            self._run("public-key", f"--key={self.settings.key}")
        elif self.uses_public_log:
            self._run("trusted-root", "create", "--with-default-services")
        else:
            return False
        with suppress(Unavailable):  # That service may only just have come back.
            self._run(*whole)
            return True
        return False

    def sign_file(self, path: Path, bundle: Path) -> None:
        self._run("sign-blob", *self._for_signing(), f"--bundle={bundle}", path)

    def has_signed_file(self, path: Path, bundle: Path) -> bool:
        if not (bundle.is_file() and (self.settings.key or self.identity)):
            return False
        return self._accepts("verify-blob", bundle, path)

    def sign_image(self, image: str) -> None:
        self._run("sign", *self._for_signing(), image=image)

    def attest(self, image: str, kind: str, predicate: dict[str, Any]) -> None:
        with scratch_folder() as work:
            write_text(work / "predicate", json.dumps(predicate))
            own = (f"--type={kind}", f"--predicate={work / 'predicate'}")
            self._run("attest", *self._for_signing(), *own, image=image)

    def statement_in(self, bundle: bytes, digest: str) -> dict[str, Any] | None:
        """None unless the signer has made it, and of this very digest."""
        algorithm, _, digits = digest.partition(":")
        try:
            statement = dict(
                json.loads(base64.b64decode(json.loads(bundle)["dsseEnvelope"]["payload"]))
            )
            kind, subjects = statement["predicateType"], statement["subject"]
            is_of_it = any(each["digest"].get(algorithm) == digits for each in subjects)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        with scratch_folder() as work:
            write_bytes(work / "bundle", bundle)
            claims = (f"--type={kind}", f"--digest={digits}", f"--digestAlg={algorithm}")
            is_signed = is_of_it and self._accepts(
                "verify-blob-attestation", work / "bundle", *claims
            )
        return statement if is_signed else None
