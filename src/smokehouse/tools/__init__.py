"""Programs that we call and do not write: cosign and Grype."""

import json
import platform
import shutil

from smokehouse.errors import Unavailable
from smokehouse.files import cache_folder, own_table, scratch_folder, write_text
from smokehouse.wheels import conda

_PINS = own_table("tools/pins.toml")


def program(name: str) -> str:
    """The one on PATH, or else conda-forge's, which is fetched once and checked by its hash."""
    if found := shutil.which(name):
        return found
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable(f"there is no {name} on PATH.", "install it.")
    path = cache_folder() / "tools" / _PINS[name]["sha256"] / name
    if not path.is_file():
        with scratch_folder() as work:
            package = _PINS[name] | {"part": name, "subdir": "linux-64"}
            write_text(work / "list.json", json.dumps([package]))
            conda.run_script(f"fetch {name}", "unpack", work / "list.json", work, work / "parts")
            path.parent.mkdir(parents=True, exist_ok=True)
            (work / "parts" / name / "bin" / name).replace(path)
    return str(path)
