"""A CycloneDX bill of an image's wheels and OS packages."""

from typing import Any
from urllib.parse import quote

from smokehouse import __version__
from smokehouse.lock.lockfile import Entry, Lock
from smokehouse.results.builds import Build


def _component(kind: str, name: str, version: str, qualifier: str = "") -> dict[str, Any]:
    purl = f"pkg:{kind}/{quote(name)}@{quote(version, safe='')}{qualifier}"
    return {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}


def _package(entry: Entry, build: Build) -> dict[str, Any]:
    installed = build.built if entry.kind == "source" and build.built else entry
    # A scanner knows the advisories of 2.13.0, and none of 2.13.0+cpu.
    component = _component("pypi", entry.name, entry.version.partition("+")[0])
    component |= {
        "version": entry.version,
        "hashes": [{"alg": "SHA-256", "content": installed.sha256}],
    }
    properties = {"file": installed.file}
    if entry.kind == "source":
        properties |= {"sdist": entry.file, "sdist-sha256": entry.sha256}
        properties |= {f"patch:{name}": sha256 for name, sha256 in entry.patches.items()}
    elif entry.patched:
        properties |= {f"patch:{name}": sha256 for name, sha256 in entry.patched.patches}
    component["properties"] = [
        {"name": f"smokehouse:{k}", "value": v} for k, v in properties.items()
    ]
    return component


def sbom_of(lock: Lock, build: Build) -> dict[str, Any]:
    distro = f"?distro=debian-{build.os_release}" if build.os_release else ""
    image = {
        "type": "container",
        "bom-ref": build.digest,
        "name": build.stack,
        "version": build.digest,
        "properties": [{"name": "smokehouse:base", "value": build.base}],
    }
    components = [_package(entry, build) for entry in lock.packages]
    components += [
        _component("deb/debian", *row, distro) for row in sorted(build.os_packages.items())
    ]
    tool = {"type": "application", "name": "smokehouse", "version": __version__}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"tools": {"components": [tool]}, "component": image},
        "components": components,
        "dependencies": [{"ref": build.digest, "dependsOn": [c["bom-ref"] for c in components]}],
    }
