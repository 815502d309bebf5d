"""Write the virtual GPU's lists of the driver's and NVML's interfaces, from NVIDIA's headers.

Add each new CUDA release to RELEASES, and run this with the project installed.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from uv import find_uv_bin

from smokehouse.hardware.cuda import as_number

RELEASES = [
    *("11.8", "12.0", "12.1", "12.2", "12.3", "12.4", "12.5", "12.6", "12.8", "12.9"),
    *("13.0", "13.1", "13.2", "13.3", "13.4", "13.5"),
]
FOLDER = Path(__file__).parents[1] / "src/smokehouse/virtual_gpu/api"
NOTICE = "# Written by scripts/read_cuda_headers.py, from NVIDIA's headers."
ATTRIBUTES = {
    "device": "CU_DEVICE_ATTRIBUTE_",
    "function": "CU_FUNC_ATTRIBUTE_",
    "launch": "CU_LAUNCH_ATTRIBUTE_",
}


def headers_of(project: str, release: str) -> dict[str, str]:
    major = int(release.partition(".")[0])
    name = project if major >= 13 else f"{project}-cu{major}"
    with tempfile.TemporaryDirectory() as folder:
        install = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", f"--target={folder}"]
        subprocess.run([*install, f"{name}=={release}.*"], check=True)
        texts = {path.name: path.read_text("utf-8") for path in Path(folder).rglob("*.h")}
    return {name: re.sub(r"(?s)/\*.*?\*/", "", text) for name, text in texts.items()}


def driver_functions(headers: dict[str, str]) -> Iterator[str]:
    """A typedef has each variant's CUDA version, and the newest variant has the highest suffix."""
    typedefs = "".join(text for name, text in headers.items() if name.endswith("Typedefs.h"))
    versions = defaultdict(set)
    for name, version in re.findall(r"\*\s*PFN_(cu\w+?)_v(\d{4,5})\)", typedefs):
        versions[name].add(int(version))
    declarations = "".join(text for name, text in headers.items() if name.startswith("cuda"))
    suffixes = defaultdict(set)
    for name, suffix in re.findall(r"\b(cu[A-Z]\w+?)_v(\d)\b", declarations):
        suffixes[name].add(int(suffix))
    for name in sorted(versions):
        highest = max(suffixes[name], default=1)
        newest_first = sorted(versions[name], reverse=True)
        for suffix, version in sorted(zip(range(highest, 0, -1), newest_first, strict=False)):
            yield f"{name}_v{suffix} {version}" if suffix > 1 else f"{name} {version}"


def attributes(headers: dict[str, dict[str, str]]) -> Iterator[str]:
    for kind, prefix in ATTRIBUTES.items():
        first_seen: dict[int, tuple[str, int]] = {}
        for release in RELEASES:
            for name, number in re.findall(
                rf"{prefix}(\w+)\s*=\s*(\d+)", headers[release]["cuda.h"]
            ):
                since = 0 if release == RELEASES[0] else as_number(release)
                first_seen.setdefault(int(number), (name, since))
        for number, (name, since) in sorted(first_seen.items()):
            yield f"{kind} {name} {number} {since}"


def write(name: str, columns: str, rows: Iterator[str] | list[str]) -> None:
    (FOLDER / name).write_text("\n".join([NOTICE, f"# {columns}", *rows, ""]), encoding="utf-8")


def main() -> None:
    headers = {release: headers_of("nvidia-cuda-runtime", release) for release in RELEASES}
    newest = RELEASES[-1]
    write("driver.txt", "function, and the first CUDA with it", driver_functions(headers[newest]))
    columns = f"kind, name, number, and the first CUDA with it (0 for {RELEASES[0]} or earlier)"
    write("attributes.txt", columns, attributes(headers))
    nvml = headers_of("nvidia-nvml-dev", newest)["nvml.h"]
    write(
        "nvml.txt",
        "function",
        sorted(set(re.findall(r"DECLDIR[\s\w]*?[\s*]+(nvml\w+)\s*\(", nvml))),
    )


if __name__ == "__main__":
    main()
