"""Our reading of real libraries, against NVIDIA's and against reading each from its start."""

import zipfile
from pathlib import Path

import pytest

from smokehouse.facts.archive import Unpacking
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources
from smokehouse.wheels.store import fetch

from fixtures.cuda import listed_by_cuobjdump, listed_by_us
from fixtures.wheels import facts_of

ROOT = Path(__file__).parents[2]


def wheel_of(stack_name, package):
    stack = next(s for s in read_matrix(ROOT / "matrix.yaml").stacks if s.name == stack_name)
    return fetch(current_lock(stack).package(package), Catalog(stack, read_sources(ROOT)))


@pytest.mark.parametrize(
    ("stack", "package"),
    [("vllm0.35-cu130", "torch"), ("vllm0.35-cu130", "vllm"), ("vllm0.11-cu128", "vllm")],
)
def test_fatbins_agree_with_cuobjdump(stack, package, tmp_path):
    wheel = wheel_of(stack, package)
    libraries = [library for library in facts_of(wheel, package).libraries if library.units]
    assert libraries
    with zipfile.ZipFile(wheel) as archive:
        for library in libraries:
            path = Path(archive.extract(library.path, tmp_path))
            assert listed_by_us(library) == listed_by_cuobjdump(path), library.path
            print(library.path, listed_by_us(library).total())
            path.unlink()


@pytest.mark.parametrize(
    "package", ["nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nccl-cu13", "triton"]
)
def test_the_shortcuts_through_large_libraries_change_no_fact(package, monkeypatch):
    wheel = wheel_of("vllm0.35-cu130", package)
    quick = facts_of(wheel, package)
    monkeypatch.setattr(Unpacking, "read_far", Unpacking.read)
    monkeypatch.setattr("smokehouse.facts.elf._DEEP", 2**40)
    assert facts_of(wheel, package) == quick
