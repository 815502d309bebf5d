"""What an image holds beside its lock, for the SBOM: the system's packages, and all licences."""

import email
import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from pydantic import Field

from smokehouse.errors import Unavailable, tail
from smokehouse.files import scratch_folder, write_bytes
from smokehouse.image.dockerfile import INSTALL
from smokehouse.image.splice import cache
from smokehouse.oci.file_tree import FileTree
from smokehouse.oci.layout import Image
from smokehouse.parallel import run_child
from smokehouse.stored import Frozen
from smokehouse.tools import program
from smokehouse.wheels.store import stored_path
from smokehouse.wheels.wheel import Wheel

_RPM_FOLDERS = ("/var/lib/rpm", "/usr/lib/sysimage/rpm")
_LONGEST_NAME = 80  # A longer `License` is the licence's whole text.


class SystemPackages(Frozen):
    release: str | None = None  # Debian's, such as 13
    versions: dict[str, str] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)  # by which advisories know them
    licenses: dict[str, list[str]] = Field(default_factory=dict)
    purls: dict[str, str] = Field(default_factory=dict)  # of RPM packages


def system_packages(image: Image) -> SystemPackages:
    """Those of dpkg or of RPM. Reading them takes seconds, and their layers seldom change."""
    layers = image.layers_but(lambda step: INSTALL in step or "lock.json" in step)

    def make(folder: Path) -> None:
        files = FileTree(re.compile(r"status|copyright|os-release|rpmdb\.sqlite|Packages(\.db)?"))
        for layer in layers:
            files.add_layer(image.blob(layer))
        found = _read_rpm(files) or _read_dpkg(files)
        (folder / "packages.json").write_text(found.model_dump_json(), "utf-8")

    entry = cache.entry_for(
        "dpkg", [layer["digest"] for layer in layers], Path(__file__).read_bytes()
    )
    cache.ensure(entry, make, anew=False)
    return SystemPackages.model_validate_json((entry / "packages.json").read_bytes())


def _read_rpm(files: FileTree) -> SystemPackages | None:
    """RPM has had three kinds of database, and Syft reads them all."""
    databases = [path for folder in _RPM_FOLDERS for path in files.paths_in(folder)]
    if not any(map(files.read, databases)):
        return None
    with scratch_folder() as work:
        for path in filter(files.read, (*databases, "/etc/os-release")):
            write_bytes(work / f"root{path}", files.read(path))
        command = [program("syft"), "dir:root", "--override-default-catalogers=rpm-db-cataloger"]
        variables = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "HOME": str(work)}
        done = run_child(*command, "--output=syft-json", cwd=work, env=variables)
    if done.returncode:
        message = f"Syft cannot list the base's packages:\n{tail(done.stderr, 4)}"
        raise Unavailable(message, "check the base's RPM database.")
    report = json.loads(done.stdout)
    packages = {each["name"]: each for each in report["artifacts"]}
    return SystemPackages(
        release=report["distro"].get("versionID"),
        versions={name: each["version"] for name, each in packages.items()},
        purls={name: each["purl"] for name, each in packages.items()},
        licenses={
            f"rpm/{name}": [terms["value"] for terms in each["licenses"]]
            for name, each in packages.items()
        },
    )


def _read_dpkg(files: FileTree) -> SystemPackages:
    versions, sources, licenses = {}, {}, {}
    for stanza in files.read("/var/lib/dpkg/status").decode(errors="replace").split("\n\n"):
        fields = dict(re.findall(r"(?m)^(\w+): (.*)$", stanza))
        if not fields.get("Status", "").endswith(" installed"):
            continue
        name = fields["Package"]
        versions[name] = fields["Version"]
        if "Source" in fields:  # such as "gcc-14 (14.2.0-19)"
            sources[name] = fields["Source"].replace(" (", "@").rstrip(")")
        terms = files.read(f"/usr/share/doc/{name}/copyright").decode(errors="replace")
        named = re.findall(r"(?m)^License: *(\S.*)", terms)
        if named := named or re.findall(r"/common-licenses/([\w.-]*\w)", terms):
            licenses[f"deb/{name}"] = sorted({each.strip() for each in named})
    release = re.match(r"\d+", versions.get("base-files", ""))  # whose version is Debian's own
    return SystemPackages(
        release=release[0] if release else None,
        versions=versions,
        sources=sources,
        licenses=licenses,
    )


def wheel_licenses(wheels: Iterable[Wheel]) -> dict[str, list[str]]:
    """As each wheel's metadata states them. One that has left the store is passed over."""
    licenses = {}
    for wheel in (wheel for wheel in wheels if stored_path(wheel).is_file()):
        with zipfile.ZipFile(stored_path(wheel)) as archive:
            name = next(n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
            metadata = email.message_from_string(archive.read(name).decode(errors="replace"))
        classifiers = (each.split(" :: ") for each in metadata.get_all("Classifier", []))
        classified = [words[-1] for words in classifiers if words[0] == "License"]
        written = metadata.get("License", "").strip()
        if expression := metadata.get("License-Expression"):
            licenses[f"pypi/{wheel.name}"] = [expression]
        elif written not in ("", "UNKNOWN") and len(written) <= _LONGEST_NAME:
            licenses[f"pypi/{wheel.name}"] = [written]
        elif classified or written not in ("", "UNKNOWN"):
            licenses[f"pypi/{wheel.name}"] = classified or [written.splitlines()[0][:_LONGEST_NAME]]
    return licenses


def base_python(image: Image) -> str | None:
    """Docker's Python images say it in a variable, and no package manager knows of it."""
    variables = dict(entry.partition("=")[::2] for entry in image.config()["config"]["Env"])
    return variables.get("PYTHON_VERSION")
