"""`toolkit`, with NVIDIA's real nvcc for CUDA 12 from conda-forge."""

import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from smokehouse.lock.lockfile import current_lock
from smokehouse.release.statements import sbom_of
from smokehouse.results.builds import builds_of

from fixtures import small_stack
from fixtures.evidence import add_build, stack_of
from fixtures.wheels import make_wheel

RUNTIME = "nvidia-cuda-runtime-cu12"
PROGRAM = """
set -e; cd /cache; export TMPDIR=/cache
cat >k.cu <<CU
#include <cmath>
#include <cuda.h>
__global__ void kernel(double *x) { *x = sinpi(*x) + cospi(*x); }
int main() { kernel<<<1, 1>>>(nullptr); CUcontext c; return cuCtxGetCurrent(&c); }
CU
nvcc -arch=sm_80 -Xcompiler -fPIC -c k.cu
g++ -shared k.o -Wl,--no-as-needed -L$CUDA_HOME/lib64 -L$CUDA_HOME/lib64/stubs -lcudart -lcuda -o k.so
nvcc --version
readelf -d k.so
"""


@pytest.fixture
def on_cuda_12(small, index, tmp_path):
    library = small_stack.driver(soname="libcudart.so.12")
    files = {"nvidia/cuda_runtime/lib/libcudart.so.12": library}
    index.add(make_wheel(tmp_path, RUNTIME, "12.8.90", files))
    return small


def toolchain_errors(project):
    findings = project.run("audit", "--json").json["stacks"][0]["findings"]
    return [each for each in findings if (each["rule"], each["severity"]) == ("toolchain", "error")]


def test_the_audit_asks_for_it_and_knows_what_it_compiles_for(on_cuda_12):
    compiling = small_stack.flashinfer_wheel(on_cuda_12.folder, {"flashinfer/jit/core.py": ""})
    settings = {"flashinfer": compiling.name, "packages": [RUNTIME]}
    on_cuda_12.locked(backends={"flashinfer": ["sm80"]}, **settings)
    (lacking,) = toolchain_errors(on_cuda_12)
    assert "add `toolkit: true`" in lacking["fix"]

    on_cuda_12.write(backends={"flashinfer": ["sm80"]}, toolkit=True, **settings)
    assert "+ conda's cuda-nvcc-tools 12.8." in on_cuda_12.ok("lock").out
    assert toolchain_errors(on_cuda_12) == []

    on_cuda_12.locked(targets=["sm103"], toolkit=True, **settings)
    (too_old,) = toolchain_errors(on_cuda_12)
    assert "of CUDA 12.8, cannot compile for sm103" in too_old["message"]

    on_cuda_12.write(**settings)
    assert "- conda's cuda-nvcc-tools 12.8." in on_cuda_12.ok("lock").out


@pytest.mark.parametrize(
    ("backends", "steered"),
    [
        ({}, [103]),
        ({"triton": ["sm75", "sm100"]}, [75, 100, 103]),
        ({"triton": ["sm75", "sm100"], "flashinfer": ["sm100"]}, [75, 103]),
    ],
)
def test_triton_steps_in_where_it_alone_is_promised_or_nvcc_is_too_old(
    on_cuda_12, backends, steered
):
    targets = ["sm75", "sm80", "sm100", "sm103"]
    on_cuda_12.locked(packages=[RUNTIME], toolkit=True, targets=targets, backends=backends)
    start = json.loads((on_cuda_12.images / "start.json").read_text())
    assert start["fallback"]["capabilities"] == steered


def test_a_stack_with_no_runtime_has_nothing_to_match(small):
    small.write(toolkit=True)
    run = small.run("lock")
    assert (run.code, "matches the CUDA runtime of the wheels" in run.err) == (2, True)


@pytest.mark.slow
def test_its_nvcc_compiles_and_links_on_a_glibc_that_declares_sinpi(on_cuda_12, buildable, docker):
    buildable.locked(python="3.11", packages=[RUNTIME], toolkit=True)
    buildable.ok("build")
    options = ["--rm", "--network=none", "--read-only", "--volume=/cache", "--entrypoint=sh"]
    output = docker("run", *options, buildable.image, "-c", PROGRAM).stdout
    for expected in ("release 12.8", "[libcudart.so.12]", "[libcuda.so.1]"):
        assert expected in output


def test_the_sbom_lists_it_with_its_licence(on_cuda_12):
    on_cuda_12.locked(packages=[RUNTIME], toolkit=True)
    stack = stack_of(on_cuda_12)
    add_build(stack, "sha256:" + "0" * 64)
    (build,) = builds_of(stack)
    bill = sbom_of(current_lock(stack), build)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(json.dumps(bill)) is None
    nvcc = next(each for each in bill["components"] if each["name"] == "cuda-nvcc-tools")
    assert nvcc["purl"].startswith("pkg:conda/cuda-nvcc-tools@12.8.")
    assert "NVIDIA" in nvcc["licenses"][0]["expression"]
