"""Work on the whole card: Triton's cubins, graphs, faults, and data between cards."""

import re
import subprocess

import pytest

from fixtures import triton_kernels
from fixtures.cuda import TOOLS
from fixtures.executor import compiled

pytestmark = pytest.mark.xdist_group("virtual cards")
START = """
module, kernel, stream, graph, values = (c_void_p() for _ in range(5))
cuda.cuModuleLoad(byref(module), sys.argv[1].encode())
cuda.cuModuleGetFunction(byref(kernel), module, b"add_one")
cuda.cuMemAlloc_v2(byref(values), c_size_t(64)), cuda.cuStreamCreate(byref(stream), 0)
def launch(offset=0):
    arguments = (c_void_p * 4)(addressof(values), *map(addressof, kept := [c_int64(offset) for _ in "abc"]))
    return cuda.cuLaunchKernel(kernel, 1, 1, 1, 128, 1, 1, 0, stream, arguments, None)
def show():
    value = c_int()
    print(cuda.cuMemcpyDtoH_v2(byref(value), values, c_size_t(4)), value.value)
"""
CAPTURE = "cuda.cuStreamBeginCapture_v2(stream, 0), launch(), cuda.cuStreamEndCapture(stream, byref(graph))\n"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        return compiled(triton_kernels.add_one, 75, "*i32 i64", debug=True)


@pytest.fixture(scope="module")
def on_t4(cards_with_triton, kernel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubin")
    (folder / "k.cubin").write_bytes(kernel.asm["cubin"])
    return lambda code, cubin=folder / "k.cubin": cards_with_triton.python(
        "t4", "580", START + code, cubin, count=2
    )


def test_a_graph_runs_at_each_replay_and_not_as_it_is_captured(on_t4):
    ran = on_t4(
        f"launch(), show()\n{CAPTURE}show()\nfor _ in range(3): cuda.cuGraphLaunch(graph, stream)\nshow()"
    )
    assert (ran.output, ran.log.executed, ran.log.only_launched) == (
        "0 1\n0 1\n0 4\n",
        ["add_one"],
        [],
    )


@pytest.mark.parametrize(
    ("code", "status", "instruction"),
    [
        ("assert launch(16) == 0", 700, "ld.global"),
        ("launch(7)", 710, "call.uni"),
        ("values.value += 2; launch()", 716, "ld.global"),
        (
            f"{CAPTURE}cuda.cuMemFree_v2(values), cuda.cuGraphLaunch(graph, stream)",
            700,
            "ld.global",
        ),
    ],
)
def test_a_fault_stays_and_names_its_kernel_and_line(on_t4, kernel, code, status, instruction):
    ran = on_t4(
        f"{code}\nprint(cuda.cuCtxSynchronize(), launch(), CDLL('libcudart.so.13').cudaGetLastError())"
    )
    (fault,) = ran.log.refusals
    assert (ran.output.split()[:3], fault.rule, fault.kernel.name) == (
        [str(status)] * 3,
        "fault",
        "add_one",
    )
    line = re.findall(r"\.loc\s+1 (\d+)", kernel.asm["ptx"].partition(instruction)[0])[-1]
    assert fault.reason.startswith(f"at triton_kernels.py:{line}, ")


@pytest.mark.parametrize("form", ["-cubin -lineinfo", "-ptx"])
def test_what_nvcc_made_is_only_launched_unless_an_operator_answers_for_it(on_t4, tmp_path, form):
    (tmp_path / "k.cu").write_text('extern "C" __global__ void add_one(int *p) { ++*p; }')
    subprocess.run(
        [TOOLS / "nvcc", *form.split(), "-arch=sm_75", "k.cu", "-o=k"], cwd=tmp_path, check=True
    )
    ran = on_t4("launch(), show()", tmp_path / "k")
    assert (ran.output, ran.log.only_launched, ran.log.executed) == ("0 0\n", ["add_one"], [])
    ran = on_t4("CDLL(None).vg_begin_answer(), launch()", tmp_path / "k")
    assert (ran.log.launches, ran.log.only_launched) == (1, [])


def test_collectives_and_shared_memory_carry_data(on_t4):
    code = """
import os
class Bytes(Structure): _fields_ = [("bytes", c_ubyte * 128)]
class Handle(Structure): _fields_ = [("bytes", c_ubyte * 64)]
nccl, name, handle, own, lent = CDLL("libnccl.so.2"), Bytes(), Handle(), c_void_p(), c_void_p()
launch(), cuda.cuIpcGetMemHandle(byref(handle), values), launch(), nccl.ncclGetUniqueId(byref(name))
rank = int(os.fork() == 0)
nccl.ncclCommInitRank(byref(own), 2, name, rank), cuda.cuIpcOpenMemHandle_v2(byref(lent), handle, 1)
FLOAT, ONE, TWO, SUM, MOST = 7, c_size_t(1), c_size_t(2), 0, 2
given, got = (c_float * 2)(1 + rank, 10 * rank), [(c_float * 4)() for _ in range(5)]
nccl.ncclAllReduce(given, got[0], TWO, FLOAT, SUM, own, None)
nccl.ncclAllGather(given, got[1], TWO, FLOAT, own, None)
nccl.ncclReduceScatter(given, got[2], ONE, FLOAT, MOST, own, None)
nccl.ncclBroadcast(given, got[3], TWO, FLOAT, 0, own, None)
nccl.ncclGroupStart(), nccl.ncclRecv(got[4], TWO, FLOAT, 1 - rank, own, None)
nccl.ncclSend(given, TWO, FLOAT, 1 - rank, own, None), nccl.ncclGroupEnd()
rank or os.wait()
print(*(" ".join(f"{x:g}" for x in each) for each in got), c_int.from_address(lent.value).value, sep=", ")
"""
    assert on_t4(code).output.splitlines() == [
        "3 10 0 0, 1 0 2 10, 10 0 0 0, 1 0 0 0, 1 0 0 0, 2",
        "3 10 0 0, 1 0 2 10, 2 0 0 0, 1 0 0 0, 2 10 0 0, 2",
    ]


def test_memory_keeps_its_bytes_from_one_mapping_to_the_next(on_t4):
    code = """
SIZE, handle, first = c_size_t(2 << 20), c_void_p(), c_void_p()
for address in (first, values): cuda.cuMemAddressReserve(byref(address), SIZE, c_size_t(0), None, 0)
cuda.cuMemCreate(byref(handle), SIZE, (c_int * 8)(1, 0, 1), 0)
cuda.cuMemMap(first, SIZE, c_size_t(0), handle, 0), memset(first, 5, 1), cuda.cuMemUnmap(first, SIZE)
cuda.cuMemMap(values, SIZE, c_size_t(0), handle, 0), launch(), show()
"""
    assert on_t4(code).output == "0 6\n"
