"""Files beside an image in its registry, as an OCI artifact whose subject is the image."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smokehouse.files import sha256_of
from smokehouse.oci.layout import MANIFEST_TYPE
from smokehouse.oci.registry import Manifest, Repository

Content = dict[str, Any] | Path  # JSON, or a file


def pushed_artifact(
    registry: Repository, image: Manifest, files: Mapping[str, Content], titles: Mapping[str, str]
) -> Manifest:
    """Both go by media type. The manifest, of the last file's type, is the caller's to tag."""

    def pushed(kind: str, content: Content) -> dict[str, Any]:
        if isinstance(content, Path):
            digest, size = f"sha256:{sha256_of(content)}", content.stat().st_size
            registry.put_blob(digest, content)
        else:
            data = json.dumps(content, indent=1).encode()
            digest, size = f"sha256:{hashlib.sha256(data).hexdigest()}", len(data)
            registry.put_blob(digest, data)
        title = titles.get(kind)
        named = {"annotations": {"org.opencontainers.image.title": title}} if title else {}
        return {"mediaType": kind, "digest": digest, "size": size, **named}

    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "artifactType": list(files)[-1],
        "config": pushed("application/vnd.oci.empty.v1+json", {}),
        "layers": [pushed(kind, content) for kind, content in files.items()],
        "subject": image.descriptor,
    }
    return Manifest(json.dumps(manifest).encode(), MANIFEST_TYPE)


def file_of(registry: Repository, tag: str, kind: str) -> bytes | None:
    manifest = registry.manifest(tag)
    layers = json.loads(manifest.data).get("layers", ()) if manifest else ()
    digests = (layer["digest"] for layer in layers if layer["mediaType"] == kind)
    return next(map(registry.blob, digests), None)
