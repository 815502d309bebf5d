"""What is said of a release: its CycloneDX bill, its evidence and its provenance."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode

from smokehouse import __version__
from smokehouse.lock.lockfile import Entry, Lock
from smokehouse.portable.baked import FOLDER
from smokehouse.release.evidence import TargetEvidence
from smokehouse.release.gate import Candidate
from smokehouse.release.servings import serving_of
from smokehouse.results import now
from smokehouse.results.builds import Baked, Build
from smokehouse.wheels.wheel import CondaPackage

_MAIN_PACKAGES = ("vllm", "torch", "flashinfer-python", "xformers", "transformers")


def _component(kind: str, name: str, version: str, qualifier: str = "") -> dict[str, Any]:
    purl = f"pkg:{kind}/{quote(name)}@{quote(version, safe='')}{qualifier}"
    return {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}


def _traced(sha256: str, properties: dict[str, str]) -> dict[str, Any]:
    return {
        "hashes": [{"alg": "SHA-256", "content": sha256}],
        "properties": [{"name": f"smokehouse:{k}", "value": v} for k, v in properties.items()],
    }


def _licensed(build: Build, key: str) -> dict[str, Any]:
    """In the package's own words, which are not always an SPDX expression."""
    names = (build.licenses or {}).get(key)
    return {"licenses": [{"license": {"name": name}} for name in names]} if names else {}


def _of_python(version: str) -> dict[str, str]:
    """Scanners know an interpreter only by this name."""
    return {"cpe": f"cpe:2.3:a:python:python:{version}:*:*:*:*:*:*:*"}


def _of_the_system(build: Build, distribution: str, release: str | None) -> list[dict[str, Any]]:
    components = []
    for name, version in sorted(build.os_packages.items()):
        if purl := (build.os_purls or {}).get(name):
            component = _component("rpm", name, version) | {"bom-ref": purl, "purl": purl}
            components.append(component | _licensed(build, f"rpm/{name}"))
            continue
        source = (build.os_sources or {}).get(name)
        qualifiers = {"distro": release and f"{distribution}-{release}", "upstream": source}
        query = urlencode({key: value for key, value in qualifiers.items() if value})
        component = _component(f"deb/{distribution}", name, version, query and f"?{query}")
        components.append(component | _licensed(build, f"deb/{name}"))
    return components


def versions_in(sbom: dict[str, Any]) -> dict[str, str]:
    """By name. The system's packages are marked, since a wheel may have the same."""
    versions = {}
    for component in (each for each in sbom["components"] if "purl" in each):
        kind = component["purl"].removeprefix("pkg:").partition("/")[0]
        name = component["name"] if kind == "pypi" else f"{component['name']} ({kind})"
        versions[name] = component["version"]
    return versions


def _package(entry: Entry, build: Build) -> dict[str, Any]:
    installed = build.built if entry.kind == "source" and build.built else entry
    # A scanner knows the advisories of 2.13.0, and none of 2.13.0+cpu.
    component = _component("pypi", entry.name, entry.version.partition("+")[0])
    component |= {"version": entry.version, **_licensed(build, f"pypi/{entry.name}")}
    properties = {"file": installed.file}
    if entry.kind == "source":
        properties |= {"sdist": entry.file, "sdist-sha256": entry.sha256}
        properties |= {f"patch:{name}": sha256 for name, sha256 in entry.patches.items()}
    elif origin := entry.built_from:
        if origin.sdist:
            properties |= {"sdist": origin.sdist.file, "sdist-sha256": origin.sdist.sha256}
        properties |= {"commit": origin.commit} if origin.commit else {}
    if entry.kind == "wheel" and entry.patched:
        properties |= {f"patch:{name}": sha256 for name, sha256 in entry.patched.patches}
    return component | _traced(installed.sha256, properties)


def _of_conda(package: CondaPackage) -> dict[str, Any]:
    qualifiers = f"?channel=conda-forge&subdir={package.subdir}"
    properties = {"file": package.file, "part": package.part}
    component = _component("conda", package.name, package.version, qualifiers)
    if package.license:
        component["licenses"] = [{"expression": package.license}]
    if package.name == "python":
        component |= _of_python(package.version)
    return component | _traced(package.sha256, properties)


def _baked(target: str, baked: Baked) -> dict[str, Any]:
    properties = {"flashinfer": " ".join(baked.flashinfer), "triton": str(baked.triton)}
    component = {"type": "file", "bom-ref": f"baked-{target}", "name": f"{FOLDER}/{target}"}
    return component | _traced(baked.digest.removeprefix("sha256:"), properties)


def sbom_of(lock: Lock, build: Build) -> dict[str, Any]:
    distribution, release = "debian", build.os_release
    if lock.system and "base" not in build.overrides:
        distribution, release = lock.system.distribution, lock.system.release
    elif build.os_purls:
        distribution = next(iter(build.os_purls.values())).split("/")[1]
    image = {
        "type": "container",
        "bom-ref": build.digest,
        "name": build.stack,
        "version": build.digest,
        "properties": [{"name": "smokehouse:base", "value": build.base}],
    }
    components = [_package(entry, build) for entry in lock.packages]
    components += map(_of_conda, lock.conda or ())
    components += [_baked(target, baked) for target, baked in (build.baked or {}).items()]
    components += _of_the_system(build, distribution, release)
    if build.python:
        components.append(_component("generic", "python", build.python) | _of_python(build.python))
    if release:
        system = {"type": "operating-system", "bom-ref": "system", "name": distribution}
        components.append(system | {"version": release})
    tool = {"type": "application", "name": "smokehouse", "version": __version__}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"tools": {"components": [tool]}, "component": image},
        "components": components,
        "dependencies": [{"ref": build.digest, "dependsOn": [c["bom-ref"] for c in components]}],
    }


def main_among(versions: Mapping[str, str]) -> dict[str, str]:
    return {name: versions[name] for name in _MAIN_PACKAGES if name in versions}


def _proof(evidence: TargetEvidence) -> dict[str, Any]:
    proof: dict[str, Any] = {"required": evidence.required, "proven": evidence.proven}
    for key, used in (("real", evidence.ran_on("forward")), ("virtual", evidence.ran_on("launch"))):
        if used:
            proof[key] = used.model_dump(exclude_none=True)
    return proof


def proven_models(candidate: Candidate, evidence: TargetEvidence) -> dict[str, dict[str, Any]]:
    """Those that have served on this target, each as it was started."""
    proven = {}
    for name, model in candidate.stack.models.items():
        if (serving := serving_of(name, evidence)).outcome == "pass":
            proven[name] = {
                "hub" if model.hub else "path": candidate.lock.source_of(model),
                "args": list(model.args),
                "gpus": model.gpus,
                "rung": serving.rung,
            }
    return proven


def evidence_of(
    candidate: Candidate, build: Build, tag: str, notes: Sequence[str], with_logs: bool
) -> dict[str, Any]:
    own = (cell for cell in candidate.cells if cell.image and cell.image.digest == build.digest)
    left_out: Any = None if with_logs else {"checks": {"__all__": {"log", "kernels"}}}
    return {
        "format": 1,
        "stack": candidate.stack.tag,
        "arch": candidate.stack.arch,
        "tag": tag,
        "digest": build.digest,
        "time": now().isoformat(),
        "notes": list(notes),
        "targets": {each.target.name: _proof(each) for each in candidate.targets},
        "models": {each.target.name: proven_models(candidate, each) for each in candidate.targets},
        "build": build.model_dump(mode="json", exclude_none=True),
        "cells": [
            cell.model_dump(mode="json", exclude_none=True, exclude=left_out) for cell in own
        ],
    }


def evidence_of_list(
    candidates: Sequence[Candidate], digest: str, tag: str, notes: Sequence[str]
) -> dict[str, Any]:
    """Of a release for both processors. Each of its images has evidence of its own."""
    return {
        "format": 1,
        "stack": candidates[0].stack.tag,
        "tag": tag,
        "digest": digest,
        "time": now().isoformat(),
        "notes": list(notes),
        "images": {each.stack.arch: each.build.digest for each in candidates if each.build},
    }


def provenance_of(candidate: Candidate, build: Build) -> dict[str, Any]:
    """SLSA's, version 1, from the build's own signed record."""
    lock, by = candidate.lock, build.built_by or {}
    base, _, base_digest = build.base.partition("@sha256:")
    inputs: list[dict[str, Any]] = [{"name": base, "digest": {"sha256": base_digest}}]
    if by.get("commit"):
        inputs.append({"uri": f"git+{by['repository']}", "digest": {"gitCommit": by["commit"]}})
    for each in (*lock.packages, *(lock.conda or ())):
        inputs.append({"name": each.file, "digest": {"sha256": each.sha256}})
    parameters = {
        "stack": build.stack,
        "lock": f"sha256:{build.lock}",
        "overrides": build.overrides,
    }
    run = {"invocationId": by["run"]} if "run" in by else {}
    return {
        "buildDefinition": {
            "buildType": "urn:smokehouse:build:v1",
            "externalParameters": parameters,
            "resolvedDependencies": inputs,
        },
        "runDetails": {
            "builder": {"id": by.get("builder", "unknown"), "version": {"smokehouse": __version__}},
            "metadata": {"finishedOn": f"{build.time:%Y-%m-%dT%H:%M:%SZ}", **run},
        },
    }
