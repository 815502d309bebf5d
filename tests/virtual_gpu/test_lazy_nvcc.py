"""With the real nvcc, on a module that is laid out as FlashInfer's are."""

import os
import subprocess

import pytest

from smokehouse.virtual_gpu import lazy
from smokehouse.virtual_gpu.lazy import commands, units

from fixtures.cuda import TOOLS

HEADER = r"""
#include <cstdio>
#include <cstdlib>
template <int N> __global__ void fill(char *out);
template <int N> __global__ void __launch_bounds__(64) fill(char *out) {
  __shared__ char room[N];
  if (N == 666) asm volatile("no.such.instruction;");
  room[threadIdx.x] = "}"[0] + '}';
  __syncthreads();
  *out = room[*out];
}
namespace {
template <int N> __global__ void hidden(char *out) {
  __shared__ char room[N];
  room[threadIdx.x] = 1;
  *out = room[*out];
}
}
template <class Kernel> void launch(Kernel kernel) {
  cudaFuncAttributes about = {};
  cudaFuncGetAttributes(&about, kernel);
  kernel<<<1, 32>>>(nullptr);
  printf("%zu %d\n", about.sharedSizeBytes, cudaGetLastError());
}
template <int> int run(int n, double half) {
  n == 100 ? launch(fill<100>) : n == 666 ? launch(fill<666>) : launch(hidden<200>);
  return half != 0.5;
}
"""
SOURCES = {
    "one_mask_1": '#include "kernels.h"\ntemplate int run<1>(int, double);',
    "two_mask_2": "template int absent<2>();",
    "binding": """
        template <int> int run(int, double);
        template <int> int absent();
        extern "C" int call(int n) { return n ? run<1>(n, 0.5) : absent<2>(); }
    """,
}
CALL = "import os; sys.exit(CDLL(sys.argv[1], os.RTLD_LAZY).call(int(sys.argv[2])))"


def compile_file(folder, name, source):
    (folder / f"{name}.cu").write_text(source)
    command = [lazy.install(folder) / "nvcc", "-gencode=arch=compute_80,code=sm_80", "-std=c++17"]
    return subprocess.run(
        [*command, "-Xcompiler=-fPIC", "-c", folder / f"{name}.cu", "-o", folder / f"{name}.o"],
        env=os.environ | {"SMOKEHOUSE_NVCC": str(TOOLS / "nvcc")},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def module(compiler, tmp_path_factory):
    folder = tmp_path_factory.mktemp("module")
    (folder / "kernels.h").write_text(HEADER)
    for name, source in SOURCES.items():
        assert compile_file(folder, name, source).returncode == 0
    objects = [f"{name}.o" for name in SOURCES]
    command = ["g++", "-shared", "-wrapper", lazy.install(folder) / "link", *objects]
    command += [f"-L{TOOLS.parent}/lib", "-l:libcudart.so.13", "-o", "attention.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "attention.so"


@pytest.mark.parametrize("size", [100, 200])
def test_a_kernel_gets_its_body_when_it_is_asked_for(cards, module, size):
    ran = cards.python("a100", "580", CALL, module, str(size))
    assert (ran.status, ran.output) == (0, f"{size} 0\n")
    assert (ran.log.launches, ran.log.refusals, ran.log.gaps) == (1, [], [])
    assert ran.log.partly_compiled == ["attention"]


@pytest.mark.parametrize(("number", "error"), [(666, "'no'"), (0, "absent")])
def test_what_is_asked_for_and_does_not_compile_is_refused(cards, module, number, error):
    ran = cards.python("a100", "580", CALL, module, str(number))
    (refusal,) = ran.log.refusals
    assert (refusal.rule, refusal.is_launch, ran.log.launches) == ("compile", True, 0)
    assert error in refusal.reason


def test_the_file_that_is_named_for_the_wanted_mask_is_tried_first(tmp_path):
    likeness = []
    for mask in range(3):
        (source := tmp_path / f"mask_{mask}.cu").write_text("template int run<>();  // namespace")
        commands.save_command(tmp_path / f"{mask}/put-off", [str(source)])
        likeness.append(units._likeness(tmp_path / str(mask), "int run<(MaskMode)1>()"))
    assert likeness[0] == likeness[2] < likeness[1]


def test_a_changed_header_is_compiled_again(cards, module):
    cards.python("a100", "580", CALL, module, "200")
    module.with_name("kernels.h").write_text(HEADER.replace("hidden<200>", "hidden<300>"))
    assert cards.python("a100", "580", CALL, module, "200").output == "300 0\n"
    module.with_name("kernels.h").write_text(HEADER)


def test_a_file_that_does_not_compile_has_the_errors_of_nvcc(compiler, tmp_path):
    done = compile_file(tmp_path, "broken", "__global__ void one() { absent(); }")
    assert done.returncode != 0
    assert 'identifier "absent" is undefined' in done.stderr
