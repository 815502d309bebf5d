"""The small program in cuda/, by which a virtual card is tested and compared with a real one."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from pathlib import Path

_SOURCE = Path(__file__).with_name("cuda")
# Each is a source file's only code.
_UNITS = (
    *("sm_75", "sm_80", "sm_86", "sm_90a", "sm_100f", "sm_100a"),
    *("compute_80", "compute_90a", "compute_100f"),
)
_EVERY_CARD = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")


def _for_code(code: str) -> str:
    return f"--generate-code=arch=compute_{code.partition('_')[2]},code={code}"


def build_program(toolkit: Path, folder: Path) -> Path:
    """`toolkit` is the folder of CUDA 13's wheels. Raises CalledProcessError."""

    def nvcc(*arguments: object) -> None:
        command = [toolkit / "bin/nvcc", *arguments]
        subprocess.run(list(map(str, command)), cwd=folder, check=True, capture_output=True)

    for code in _UNITS:
        nvcc("-c", _SOURCE / "unit.cu", _for_code(code), f"-DNAME=only_{code}", f"-o={code}.o")
    nvcc("-c", _SOURCE / "cases.cu", *map(_for_code, _EVERY_CARD))
    libraries = toolkit / "lib"
    objects = sorted(path.name for path in folder.glob("*.o"))
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-l:libcudart.so.13", "-ldl"]
    command = ["g++", "-o", "cases", *objects, *linking]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "cases"


def run_program(program: Path, environment: Mapping[str, str] | None = None) -> dict[str, str]:
    """Each case's answer."""
    output = subprocess.check_output([program], env=environment, text=True)
    return dict(line.split("\t") for line in output.splitlines())
