"""Programs that we call and do not write: cosign, Grype and Syft."""

import json
import platform
import shutil

from smokehouse.errors import Unavailable
from smokehouse.files import cache_folder, checksum_of, own_table, scratch_folder, write_text
from smokehouse.hardware.targets import X86
from smokehouse.wheels import conda

_PINS = own_table("tools/pins.toml")


def program(name: str) -> str:
    """The one on PATH, or else conda-forge's, which is fetched once and checked by its hash."""
    if found := shutil.which(name):
        return found
    arch = platform.machine()
    if platform.system() != "Linux" or arch not in conda.SUBDIRS:
        raise Unavailable(f"there is no {name} on PATH.", "install it.")
    path = cache_folder() / "tools" / checksum_of(_PINS[name], arch) / name
    if not path.is_file():
        with scratch_folder() as work:
            write_text(work / "list.json", json.dumps([_package(name, arch) | {"part": name}]))
            conda.run_script(f"fetch {name}", "unpack", work / "list.json", work, work / "parts")
            path.parent.mkdir(parents=True, exist_ok=True)
            (work / "parts" / name / "bin" / name).replace(path)
    return str(path)


def _package(name: str, arch: str) -> dict[str, str]:
    """For aarch64 only the version is pinned, and the hash is the one in conda-forge's index."""
    pin, subdir = _PINS[name], conda.SUBDIRS[arch]
    if arch == X86:
        return {**pin, "subdir": subdir}
    spec = f"{name} =={pin['file'].split('-')[1]}"
    found = json.loads(conda.run_script(f"find {name}", "solve", subdir, "2.28", spec))
    return dict(next(package for package in found if package["name"] == name))
