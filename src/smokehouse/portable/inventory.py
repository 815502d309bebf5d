"""Prints, as JSON, what this Python and its system have. It is run as a script, by itself."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from urllib.parse import unquote, urlsplit


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, errors="replace").stdout
    except OSError:
        return ""


def libraries() -> list[str]:
    listing = output_of("/sbin/ldconfig", "-p")
    names = set(re.findall(r"(?m)^\s+(\S+) \(.*(?:x86-64|AArch64)", listing))
    folders = [f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", f"{sys.base_prefix}/lib"]
    for folder in filter(None, [*folders, *os.environ.get("LD_LIBRARY_PATH", "").split(":")]):
        names.update(path.name for path in Path(folder).glob("*.so*") if path.exists())
    return sorted(names)


def compilers() -> dict[str, str]:
    """Each with its version. nvcc is looked for where FlashInfer looks."""
    found = {}
    for name in ("gcc", "g++"):
        found[name] = output_of(name, "-dumpfullversion").strip()
    home = os.environ.get("CUDA_HOME")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+\.\d+)", output_of(nvcc, "--version"))
    found["nvcc"] = release[1] if release else ""
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    found["Python.h"] = platform.python_version() if headers.exists() else ""
    return {name: version for name, version in found.items() if version}


def sources() -> list[str]:
    """Where editable packages are kept, and what a .pth file adds to the path."""
    found = [each for each in sys.path if not each.startswith((sys.prefix, sys.base_prefix))]
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            found.append(unquote(urlsplit(origin["url"]).path))
    return sorted(set(filter(None, found)))


if __name__ == "__main__":
    inventory = {
        "python": "{}.{}".format(*sys.version_info),
        "arch": platform.machine(),
        "sources": sources(),
        "folders": [each for each in sys.path if each and any(Path(each).glob("*-info"))],
        "glibc": platform.libc_ver()[1],
        "libraries": libraries(),
        "compilers": compilers(),
    }
    print(json.dumps(inventory))
