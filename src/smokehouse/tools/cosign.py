"""Signing and verifying, all of it done by cosign 3."""

import base64
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smokehouse import actions
from smokehouse.errors import BadInput, Broken, Unavailable, tail
from smokehouse.files import scratch_folder, write_text
from smokehouse.matrix.schema import Sign
from smokehouse.oci.trust import authority_folders
from smokehouse.parallel import run_child
from smokehouse.reference import parse_reference
from smokehouse.tools import program

PRIVATE_KEY = "SMOKEHOUSE_SIGNING_KEY"
_SIGNATURE = "https://sigstore.dev/cosign/sign/v1"
# What cosign says when it could not look, as against when it looked and found no good signature.
_COULD_NOT_LOOK = (
    "dial tcp",
    "tls:",
    "UNAUTHORIZED",
    "DENIED",
    "TUF",
    "unknown flag",
    "public key",
)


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
        if "://" not in key and not Path(key).is_file():
            fix = "name the cosign.pub that `cosign generate-key-pair` wrote."
            raise BadInput(f"there is no public key {key}.", fix)
        return [f"--key={key}", "--insecure-ignore-tlog"]

    def _run(self, *arguments: object, image: str | None = None) -> str:
        """Raises Broken with cosign's own words."""
        environment = {"COSIGN_PASSWORD": "", **os.environ}  # Unset, it would ask for one.
        if image and (folders := authority_folders(parse_reference(image).host or "")):
            usual = environment.get("SSL_CERT_DIR", "/etc/ssl/certs")
            environment["SSL_CERT_DIR"] = os.pathsep.join([*map(str, folders), usual])
        command = [program("cosign"), *map(str, arguments), *filter(None, [image])]
        done = run_child(*command, env=environment)
        if not done.returncode:
            return done.stdout
        said = done.stderr.rpartition("error during command execution:")[2]
        message = f"cosign {arguments[0]} says:\n{tail(said, 5)}"
        if str(arguments[0]).startswith("verify") and not any(w in said for w in _COULD_NOT_LOOK):
            raise Broken(message, "do not trust it, and find out who made it.")
        fix = (
            f"check {PRIVATE_KEY} and COSIGN_PASSWORD, the registry, and that cosign is 3 or later."
        )
        raise Unavailable(message, fix)

    def sign_file(self, path: Path, bundle: Path) -> None:
        self._run("sign-blob", *self._for_signing(), f"--bundle={bundle}", path)

    def has_signed_file(self, path: Path, bundle: Path) -> bool:
        if not (bundle.is_file() and (self.settings.key or self.identity)):
            return False
        try:
            self._run("verify-blob", *self.for_verifying(), f"--bundle={bundle}", path)
        except Broken:
            return False
        return True

    def sign_image(self, image: str) -> None:
        self._run("sign", *self._for_signing(), image=image)

    def attest(self, image: str, kind: str, predicate: dict[str, Any]) -> None:
        with scratch_folder() as work:
            write_text(work / "predicate", json.dumps(predicate))
            own = (f"--type={kind}", f"--predicate={work / 'predicate'}")
            self._run("attest", *self._for_signing(), *own, image=image)

    def verify_image(self, image: str) -> None:
        """cosign takes any attestation for a signature, and a release must have a real one."""
        found = json.loads(self._run("verify", *self.for_verifying(), image=image))
        if not any(each["critical"]["type"] == _SIGNATURE for each in found):
            raise Broken("it has attestations, and no signature.", "release it again.")

    def attested(self, image: str, kind: str) -> list[dict[str, Any]]:
        """The predicates of that kind which the signer has made of this very digest."""
        said = self._run("verify-attestation", *self.for_verifying(), f"--type={kind}", image=image)
        payloads = (base64.b64decode(json.loads(line)["payload"]) for line in said.splitlines())
        return [json.loads(payload)["predicate"] for payload in payloads]
