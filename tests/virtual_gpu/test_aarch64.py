"""The card, compiled for aarch64 and run under QEMU, beside the same for this machine."""

import os
import shutil
import subprocess

import pytest
import triton.language as tl

from smokehouse.portable import elf
from smokehouse.virtual_gpu import lazy, log
from smokehouse.virtual_gpu.build import CORE, build_card, with_card
from smokehouse.virtual_gpu.cards import describe
from smokehouse.virtual_gpu.lazy import units

from fixtures import triton_kernels as kernels
from fixtures.executor import compiled

PROGRAM = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
enum { COUNT = 1 << 17, SIZE = 4 * COUNT };
static float values[COUNT];
double through_a_stub(void);

static void show(const char *name, int status, void *results) {
  unsigned sum = 0;
  cuMemcpyDtoH_v2(values, results, (size_t)SIZE);
  for (int i = 0; i < COUNT; i++) sum = 31 * sum + ((unsigned *)values)[i];
  printf("%s %d %.4f %x\n", name, status, values[1], sum);
}

int main(int count, char **words) {
  char name[80];
  void *inputs, *results, *module, *kernel, *none = 0;
  long one = 1;
  cuDeviceGetName(name, sizeof name, 0);
  printf("%s, %d %d %g\n", name, cuInit(0), cuTexRefCreate(&none), through_a_stub());
  cuMemAlloc_v2(&inputs, (size_t)SIZE), cuMemAlloc_v2(&results, (size_t)SIZE);
  for (int i = 0; i < COUNT; i++) values[i] = 0.5f + (i * 37 % 101) / 37.0f;
  cuMemcpyHtoD_v2(inputs, values, (size_t)SIZE);
  for (char **word = words + 2; *word; word += 3) { /* a cubin, its kernel, its shared memory */
    void *plain[] = {&inputs, &results, &none, &none};
    void *product[] = {&inputs, &inputs, &results, &one, &none, &none};
    cuModuleLoad(&module, word[0]), cuModuleGetFunction(&kernel, module, word[1]);
    cuFuncSetAttribute(kernel, 8 /* the most dynamic shared memory */, atoi(word[2]));
    void **given = word[1][0] == 'p' ? product : plain;
    show(word[1], cuLaunchKernel(kernel, 1, 1, 1, 128, 1, 1, atoi(word[2]), none, given, none), results);
  }
  show("cleared", cuMemsetD8_v2(inputs, 0, (size_t)SIZE), inputs);
  puts(dlsym(dlopen(words[1], RTLD_LAZY), "cuInit") ? "replaced" : "not replaced");
}
"""
# Every register for arguments is used, and one for the place of the result.
MIX = """
typedef struct { double sum, more[4]; } Large;
Large mix(long a, long b, long c, long d, long e, long f, long g, long h,
          double s, double t, double u, double v, double w, double x, double y, double z)
"""
BODY = "{ return (Large){a + 2*b + 3*c + 4*d + 5*e + 6*f + 7*g + 8*h + s + 2*t + 3*u + 4*v + 5*w + 6*x + 7*y + 8*z}; }"
CALLER = (
    "; double through_a_stub(void) { return mix(1,2,3,4,5,6,7,8, .1,.2,.3,.4,.5,.6,.7,.8).sum; }"
)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("cubins"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(folder))
        for kernel in (
            compiled(kernels.floats, 90, "*fp32 *fp32", n=128),
            compiled(kernels.round_trips, 90, "*fp32 *fp32", n=128),
            compiled(kernels.product, 90, "*fp32 *fp32 *fp32 i32", n=64, narrow=tl.float16),
        ):
            (folder / kernel.name).write_bytes(kernel.asm["cubin"])
            words += [folder / kernel.name, kernel.name, str(kernel.metadata.shared)]
    return words


def answers(folder, launches, emulator=()):
    """With whichever gcc is on the path."""

    def build(name, source, *more):
        command = ["gcc", "-w", "-fPIC", "-xc", "-", "-xnone", "-o", folder / name, *more]
        subprocess.run(command, input=source, text=True, check=True)

    card, compat = folder / "card", folder / "compat"
    (folder / "packages/triton").mkdir(parents=True)
    compat.mkdir()
    (compat / "libcuda.so.1").touch()
    rule = {"version": "595.45.04", "folder": str(compat), "branches": [580]}
    build_card(describe("gh200", "580", 1, rule), folder / "packages", card, ["-O0"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(units, "_MACROS", lazy.install(folder) / "lazy/assembly.h")
        units._assemble(units._stubs(["mix"], folder / "module"), folder / "stubs.o")
    build("libreal.so", MIX + BODY, "-shared")
    build("libstubs.so", MIX + CALLER, "-shared", folder / "stubs.o")
    libraries = (folder / "libstubs.so", folder / "libreal.so", card / "driver/libcuda.so.1")
    build("program", PROGRAM, "-Wl,--no-as-needed", *libraries, card / CORE)
    log.start_log(folder / "log")
    variables = with_card({log.VARIABLE: str(folder / "log")}, card)
    command = [folder / "program", compat / "libcuda.so.1", *launches]
    if emulator:  # They are for the program, and not for QEMU itself.
        command = [
            *emulator,
            *(w for n, v in variables.items() for w in ("-E", f"{n}={v}")),
            *command,
        ]
    output = subprocess.check_output(command, env={} if emulator else variables, text=True)
    seen = log.read_log(folder / "log")
    return output.splitlines(), seen.executed, [gap.call for gap in seen.gaps]


@pytest.mark.long
def test_a_program_gets_the_same_answers(cross_compiler, launches, tmp_path, monkeypatch):
    here = answers(tmp_path / "here", launches)
    (tmp_path / "gcc").write_text(  # A cross-compiler has no processor of its own to ask.
        f'#!/bin/bash\nexec {cross_compiler} "${{@/-march=native/-march=armv8-a}}"\n'
    )
    (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    emulator = (shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu")
    assert answers(tmp_path / "arm", launches, emulator) == here

    lines, executed, gaps = here
    assert lines[0] == "NVIDIA GH200 480GB, 0 801 224.4"
    assert [line.rpartition(" ")[0] for line in lines[1:3]] == [
        "floats 0 4.4817",
        "round_trips 0 1.5000",
    ]
    assert lines[4:] == ["cleared 0 0.0000 0", "replaced"]
    assert (sorted(executed), gaps) == (["floats", "product", "round_trips"], ["cuTexRefCreate"])


def test_a_section_is_no_export(cross_compiler, tmp_path):
    """NVIDIA's libraries for aarch64 list sections among their symbols, as this one does."""
    command = [cross_compiler, "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "lib.so"]
    subprocess.run(command, input="int cudaFree(void) { return 0; }", text=True, check=True)
    listing = subprocess.check_output(["readelf", "--dyn-syms", tmp_path / "lib.so"], text=True)
    assert "SECTION" in listing
    assert elf.symbols(tmp_path / "lib.so", defined=True) == {"cudaFree"}
