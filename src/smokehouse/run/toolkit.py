"""The CUDA toolkit of a run on this machine: the one that an image of the stack would have.

That is NVIDIA's wheels from CUDA 13 on, and conda-forge's packages before. It is never this
machine's own, which production need not have.
"""

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.errors import SmokehouseError
from smokehouse.files import cache_folder, checksum_of, link_or_copy
from smokehouse.hardware import cuda
from smokehouse.hardware.systems import numbers
from smokehouse.image import contents
from smokehouse.image.context import SCRIPTS
from smokehouse.image.request import unpacked_parts
from smokehouse.lock.resolve import NEWEST_GLIBC, resolve
from smokehouse.lock.system import solve_toolkit
from smokehouse.lock.uv import ResolverInput, Unresolved
from smokehouse.matrix.pins import Pin
from smokehouse.matrix.stack import Stack
from smokehouse.progress import Progress
from smokehouse.run.install import install, keep
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.wheel import CondaPackage

SYSTEM_PATH = "/usr/bin:/bin"
_COMPILER = (cuda.NVCC, "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl")
_LIBRARIES = ("nvidia-cuda-runtime", "nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-curand")
Versions = Mapping[str, str]  # by package


@dataclass(frozen=True)
class Toolkit:
    home: Path
    includes: Sequence[str] = ()
    is_borrowed: bool = False


def _assemble(home: Path, parts: contents.Toolkit) -> Toolkit:
    """By the image's own script. It needs gcc, whose absence the probes report."""
    script = (SCRIPTS / "cuda-home.sh").read_text("utf-8").replace("/opt/cuda", '"$CUDA_HOME"')
    command = ["sh", "-c", script, "cuda-home.sh", parts.folder, *parts.libraries]
    with FileLock(home.with_suffix(".lock")):
        if not (home / "lib64/stubs/libcuda.so").exists():  # which it writes last
            shutil.rmtree(home, ignore_errors=True)
            Path(parts.folder, "lib64").unlink(missing_ok=True)
            variables = {"PATH": SYSTEM_PATH, "CUDA_HOME": str(home)}
            subprocess.run(command, env=variables, capture_output=True)
    return Toolkit(home, parts.includes)


def own_toolkit(
    venv: Path, versions: Versions, python: str, conda: Sequence[CondaPackage], catalog: Catalog
) -> Toolkit | None:
    """Of `conda`, if it has any packages, or else of the wheels in an environment of ours."""
    if not conda:
        parts = contents.toolkit_in(versions, python, str(venv))
        return _assemble(venv.with_name("cuda"), parts) if parts else None
    identity = checksum_of(venv, conda)[:32]
    folder = cache_folder() / "environments" / identity

    def make(_: int) -> list[Path]:
        shutil.copytree(unpacked_parts(conda, catalog), folder, True, copy_function=_linked)
        return [path for path in folder.rglob("*") if path.is_file()]

    keep(folder, identity, make)
    parts = contents.conda_toolkit(versions, python, str(venv), str(folder))
    return _assemble(folder / "cuda", parts)


def _linked(source: str, destination: str) -> None:
    link_or_copy(Path(source), Path(destination))
    shutil.copymode(source, destination)


def toolkit_for_check(
    venv: Path,
    is_ours: bool,
    versions: Versions,
    stack: Stack,
    catalog: Catalog,
    progress: Progress,
) -> Toolkit | None:
    """The stack's own if that is whole. Else one is borrowed, as a host with a toolkit has one."""
    # A resolver is free to mix parts of several releases, and often does.
    releases = {numbers(versions.get(name, ""))[:2] for name in (cuda.NVCC, *cuda.PARTS_OF_NVCC)}
    if is_ours and len(releases) == 1 and cuda.NVCC in versions:
        return own_toolkit(venv, versions, stack.python, (), catalog)
    release = cuda.runtime_release(versions)
    if not release or versions.keys().isdisjoint(BACKENDS["flashinfer"].packages):
        return None
    try:
        if _LIBRARIES[0] in versions:
            pins = [Pin(name, f"=={release}.*") for name in _COMPILER]
            pins += [Pin(name, f"=={versions[name]}") for name in _LIBRARIES if name in versions]
            wanted = ResolverInput(stack.python, NEWEST_GLIBC, tuple(pins), None, arch=stack.arch)
            wheels = resolve(wanted, stack, catalog)
            lender = install(wheels, stack.python, catalog, progress)
            lent = {wheel.name: wheel.version for wheel in wheels}
            toolkit = own_toolkit(lender, lent, stack.python, (), catalog)
        else:
            with progress.step(f"Fetching the toolkit of CUDA {release}"):
                packages = solve_toolkit(release, NEWEST_GLIBC, stack.arch)
                toolkit = own_toolkit(venv, versions, stack.python, packages, catalog)
    except (Unresolved, SmokehouseError):
        progress.note(f"No toolkit of CUDA {release} is to be had, so FlashInfer cannot compile.")
        return None
    return toolkit and replace(toolkit, is_borrowed=True)
