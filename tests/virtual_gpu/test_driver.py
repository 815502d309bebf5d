"""The virtual card's driver, asked directly, and its libraries held against NVIDIA's."""

import ctypes
import re
import subprocess
import sys

import pytest

from smokehouse.hardware.targets import TARGETS, Target, find_target
from smokehouse.portable import elf
from smokehouse.virtual_gpu.build import SOURCE
from smokehouse.virtual_gpu.cards import CARDS, card_for
from smokehouse.virtual_gpu.description import driver_functions, rows_of

from fixtures.cuda import TOOLS

pytestmark = pytest.mark.xdist_group("virtual cards")
RUNTIME = TOOLS.parent / "lib/libcudart.so.13"
KERNEL = """
extern "C" __global__ void __launch_bounds__(64) kernel(int *p) {
  __shared__ int own[100];
  own[threadIdx.x] = *p, __syncthreads(), *p = own[*p];
}
"""
LOAD = """
module, kernel, shared, threads = c_void_p(), c_void_p(), c_int(), c_int()
status = cuda.cuModuleLoadData(byref(module), open(sys.argv[1], "rb").read())
status = status or cuda.cuModuleGetFunction(byref(kernel), module, b"kernel")
if not status:
    cuda.cuFuncGetAttribute(byref(threads), 0, kernel), cuda.cuFuncGetAttribute(byref(shared), 1, kernel)
    assert (threads.value, shared.value) == (64, 400)
    assert cuda.cuModuleGetFunction(byref(c_void_p()), module, b"other") == 500
print(status)
"""


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        ("-cubin -arch=sm_80", {("l4", "580"): 0, ("t4", "580"): 209, ("h100", "580"): 209}),
        ("-cubin -arch=sm_75", {("t4", "580"): 0, ("t4", "570"): 200}),
        ("-cubin -arch=sm_100a", {("b200", "580"): 0, ("b300", "580"): 209}),
        ("-cubin -arch=sm_100f", {("b300", "580"): 0, ("rtx5090", "580"): 209}),
        ("-ptx -arch=sm_75", {("rtx5090", "580"): 0, ("t4", "570"): 222}),
        (
            "-fatbin -arch=sm_75 -Xfatbin=-compress-all --compress-mode=speed",
            {("t4", "580"): 0, ("h100", "580"): 0},
        ),
        (
            "-fatbin -arch=compute_75 -Xfatbin=-compress-all --compress-mode=size",
            {("t4", "580"): 0, ("t4", "570"): 222},
        ),
    ],
)
def test_code_that_is_loaded_at_run_time(cards, tmp_path, options, statuses):
    (tmp_path / "k.cu").write_text(KERNEL)
    subprocess.run([TOOLS / "nvcc", *options.split(), "k.cu", "-o=k"], cwd=tmp_path, check=True)
    got = {card: cards.python(*card, LOAD, tmp_path / "k").output for card in statuses}
    assert got == {card: f"{status}\n" for card, status in statuses.items()}


def test_a_driver_lacks_what_came_after_it(cards):
    code = """
function, value = c_void_p(), c_int()
cuda.cuGetProcAddress_v2(b"cuLogsCurrent", byref(function), 12080, 0, byref(value))
print(hasattr(cuda, "cuLogsCurrent"), value.value, cuda.cuDeviceGetAttribute(byref(value), 147, 0))
"""
    assert cards.python("t4", "570", code).output.split() == ["False", "1", "1"]
    assert cards.python("t4", "580", code).output.split() == ["True", "2", "801"]


def test_an_unimplemented_call_fails_and_is_logged_and_a_harmless_one_is_not(cards):
    code = """
print(cuda.cuProfilerStart(), cuda.cuMemPrefetchAsync(), cuda.cuMemPrefetchAsync_ptsz())
print(CDLL("libcudart.so.13").cudaMallocManaged(), CDLL("libcublasLt.so.13").cublasLtMatrixTransform())
print(CDLL("libnvidia-ml.so.1").nvmlDeviceGetPowerUsage())
"""
    ran = cards.python("t4", "580", code)
    assert ran.output.split() == ["0", "801", "801", "801", "15", "3"]
    calls = "cuMemPrefetchAsync cudaMallocManaged cublasLtMatrixTransform nvmlDeviceGetPowerUsage"
    assert [gap.call for gap in ran.log.gaps] == calls.split()


def test_nvml_tells_where_a_card_is_and_that_nobody_else_uses_it(cards):
    code = """
nvml, card, count, pci = CDLL("libnvidia-ml.so.1"), c_void_p(), c_uint(8), create_string_buffer(68)
nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(card))
print(nvml.nvmlDeviceGetComputeRunningProcesses(card, byref(count), None), count.value)
nvml.nvmlDeviceGetPciInfo_v3(card, pci)
nvml.nvmlDeviceGetHandleByPciBusId_v2(pci.raw[36:], byref(found := c_void_p()))
nvml.nvmlDeviceGetCpuAffinity(card, 16, processors := (c_ulong * 16)())
print(found.value == card.value, any(processors))
"""
    ran = cards.python("t4", "580", code)
    assert (ran.output.split(), ran.log.gaps) == (["0", "0", "True", "True"], [])


def test_a_crash_is_logged_only_if_it_is_the_cards(cards):
    ours = cards.python("t4", "580", "cuda.cuDriverGetVersion(None)")
    theirs = cards.python("t4", "580", "string_at(1)")
    assert (ours.status, len(ours.log.gaps), theirs.status, theirs.log.gaps) == (-11, 1, -11, [])


def test_memory_that_is_mapped_counts_until_it_is_released_and_unmapped(cards):
    code = """
GIB, address, handle, free = c_size_t(2**30), c_void_p(), c_void_p(), c_size_t()
def show(status):
    cuda.cuMemGetInfo_v2(byref(free), byref(c_size_t()))
    print(status, free.value >> 30)
on_the_card = (c_int * 8)(1, 0, 1)
show(cuda.cuMemAddressReserve(byref(address), c_size_t(2**40), c_size_t(0), None, 0))
show(cuda.cuMemCreate(byref(handle), c_size_t(2**34), on_the_card, 0))
show(cuda.cuMemCreate(byref(handle), GIB, on_the_card, 0))
show(cuda.cuMemMap(address, GIB, c_size_t(0), handle, 0) or cuda.cuMemRelease(handle))
show(cuda.cuMemUnmap(address, GIB))
"""
    assert cards.python("t4", "580", code).output == "0 14\n2 14\n0 13\n0 13\n0 14\n"


def test_a_library_that_the_loader_would_not_find_is_still_missing(cards):
    code = "import ctypes; print(ctypes.CDLL('libcudart.so.13').cudaFree(None))"
    python = [sys.executable, "-c", code]
    assert cards.run("t4", "580", *python).output == "0\n"
    loader = ["/lib64/ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", "/nowhere"]
    assert "cannot open shared" in cards.run("t4", "580", *loader, *python).output


def test_our_runtime_has_the_real_ones_symbols_and_words(cards):
    listed = (SOURCE / "card.h").read_text().partition("} Status;")[0]
    statuses = list(map(int, re.findall(r"= (\d+),", listed)))
    code = f"""
runtime = CDLL("libcudart.so.13")
for ask in (runtime.cudaGetErrorName, runtime.cudaGetErrorString):
    ask.restype = c_char_p
    print([ask(status) for status in {statuses}])
"""
    real, words = ctypes.CDLL(RUNTIME), ""
    for ask in (real.cudaGetErrorName, real.cudaGetErrorString):
        ask.restype = ctypes.c_char_p
        words += f"{[ask(status) for status in statuses]}\n"
    assert cards.python("t4", "580", code).output == words
    ours = cards.folder / "t4-580-1/stack/libcudart.so.13"
    assert elf.symbols(ours, defined=True) == elf.symbols(RUNTIME, defined=True)


def test_the_lists_agree_with_the_real_header(cards):
    header = (TOOLS.parent / "include/cuda.h").read_text()
    declared = set(re.findall(r"(?m)^CUresult CUDAAPI (cu\w+)\(", header))
    assert len(declared) > 300
    assert {re.sub(r"_v\d$", "", name) for name in declared} <= driver_functions(13000).keys()
    cards.python("t4", "580", "")
    core = elf.symbols(cards.folder / "t4-580-1/libvirtualgpu.so", defined=True)
    implemented = {name[3:] for name in core if re.match("vg_cu[A-Z]", name)}
    assert implemented <= driver_functions(99000).keys()
    assert implemented.isdisjoint(name for row in rows_of("harmless.txt") for name in row)


def test_a_name_gives_its_card_and_an_architecture_its_commonest():
    assert card_for(Target("sm80")) == "a100"
    assert card_for(Target("sm80"), ["T4", "NVIDIA A100 80GB"]) == "a100-80gb"
    assert card_for(Target("sm86"), ["rtx3080"]) == "a10"
    assert all(str(find_target(name)) == card["target"] for name, card in CARDS.items())
    lacking = [str(target) for target in TARGETS if target.is_gpu and not card_for(target)]
    assert lacking == ["sm87", "sm110"]  # Jetson boards


def test_each_of_several_cards_has_its_own_memory_and_may_share_it(cards):
    code = """
import os
count, context, block, lent = c_int(), c_void_p(), c_void_p(), c_void_p()
def free_on(device):
    free, total = c_size_t(), c_size_t()
    cuda.cuDevicePrimaryCtxRetain(byref(context), device), cuda.cuCtxSetCurrent(context)
    cuda.cuMemGetInfo_v2(byref(free), byref(total))
    return free.value >> 30
class Handle(Structure): _fields_ = [("bytes", c_char * 64)]
handle = Handle()
free_on(1), cuda.cuMemAlloc_v2(byref(block), c_size_t(10 << 30))
assert cuda.cuIpcGetMemHandle(byref(handle), block) == 0
free_on(0)
assert cuda.cuIpcOpenMemHandle_v2(byref(lent), handle, 1) == 0
print(free_on(0), free_on(1), cuda.cuDeviceGet(byref(count), 2))
for visible in ("1,0", "1", "1,7,0", ""):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    cuda.cuDeviceGetCount(byref(count)), print(count.value)
"""
    ran = cards.python("t4", "580", code, count=2)
    assert (ran.output.split(), ran.log.gaps) == (["14", "4", "101", "2", "1", "1", "0"], [])


def test_copying_weights_takes_no_memory_and_keeps_what_was_written(cards):
    code = """
import resource
size, source, copy = 4 << 30, c_void_p(), c_void_p()
for block in (source, copy): cuda.cuMemAlloc_v2(byref(block), c_size_t(size))
memset(source.value + size // 2 - 1, 7, 2), memset(copy.value + 5, 9, 1)
cuda.cuMemcpyDtoD_v2(copy, source, c_size_t(size))
print(*string_at(copy.value + size // 2 - 2, 4), *string_at(copy.value + 5, 1))
print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() < size // 20)
"""
    assert cards.python("t4", "580", code).output.split() == ["0", "7", "7", "0", "0", "True"]


def test_a_librarys_kernels_are_listed(cards, tmp_path):
    source = """
__noinline__ __device__ int helper(int *p) { return *p; }
extern "C" __global__ void only(int *p) { *p = helper(p); }
"""
    (tmp_path / "k.cu").write_text(source)
    subprocess.run(
        [TOOLS / "nvcc", "-cubin", "-arch=sm_75", "k.cu", "-o=k"], cwd=tmp_path, check=True
    )
    code = """
library, kernel, count, name = c_void_p(), c_void_p(), c_uint(), c_char_p()
cuda.cuLibraryLoadFromFile(byref(library), sys.argv[1].encode())
cuda.cuLibraryGetKernelCount(byref(count), library), cuda.cuLibraryEnumerateKernels(byref(kernel), 1, library)
cuda.cuKernelGetName(byref(name), kernel), print(count.value, name.value.decode())
"""
    assert cards.python("t4", "580", code, tmp_path / "k").output == "1 only\n"
