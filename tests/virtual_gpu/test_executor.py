"""The executor, on PTX from a real Triton and against NumPy."""

import re

import numpy as np
import pytest
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fixtures import triton_kernels as kernels
from fixtures.executor import Executor, Stopped, compiled

pytestmark = [
    pytest.mark.xdist_group("executor"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
N = 128
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def executor(compiler, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield Executor(tmp_path_factory.mktemp("executor"))


@pytest.mark.parametrize(
    ("name", "dtype"), [("i8", "i1"), ("i32", "i4"), ("u32", "u4"), ("i64", "i8")]
)
@settings(max_examples=25)
@given(st.data())
def test_integers(executor, name, dtype, data):
    a, b = data.draw(arrays(dtype, (2, N)))
    results = np.zeros((11, N), dtype)
    executor.run(compiled(kernels.integers, 75, f"*{name} " * 3, n=N), a, b, results)
    divisor, shift = (b & 63) + 1, b & 7
    rest = np.fmod(a, divisor)  # Triton rounds a quotient towards zero.
    wanted = [a + b, a - b, a * b, (a - rest) // divisor, rest, a << shift, a >> shift, a ^ ~b]
    wanted += [np.minimum(a, b), np.where(a > b, a & b, a | b), (a / 4).astype(dtype)]
    np.testing.assert_array_equal(results, wanted)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 2e-6), (64, 1e-13)])
@settings(max_examples=25)
@given(st.data())
def test_libdevice_on_any_float(executor, bits, tolerance, data):
    """The sine of a huge number takes a long path through local memory, in some lanes only."""
    x = data.draw(arrays(f"f{bits // 8}", N, elements=st.floats(width=bits, allow_subnormal=False)))
    results, wide = np.zeros((8, N), x.dtype), x.astype(float)
    executor.run(compiled(kernels.floats, 80, f"*fp{bits} " * 2, n=N), x, results)
    wanted = [np.exp(wide), np.log(wide), np.sin(wide), np.tanh(wide)]
    wanted += [abs(wide) ** (x * 0 + x.dtype.type(0.3)), np.sqrt(wide), np.floor(wide), 1 / wide]
    np.testing.assert_allclose(
        results, np.array(wanted, x.dtype), rtol=tolerance, atol=np.finfo(x.dtype).tiny
    )


def nearest(x, mantissa_bits, lowest_exponent, most):
    unit = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, lowest_exponent) - mantissa_bits)
    return np.clip(np.rint(x / unit) * unit, -most, most)


@settings(max_examples=40)
@given(
    arrays(
        "f4",
        N,
        elements=st.floats(width=32, allow_nan=False)
        | st.integers(-4096, 4096).map(lambda n: n / 512),
    )
)
def test_narrow_floats_round_to_even_and_fp8_saturates(executor, x):
    results = np.zeros((4, N), "f4")
    executor.run(compiled(kernels.round_trips, 90, "*fp32 *fp32", n=N), x, results)
    wanted = [
        x.astype("f2"),
        nearest(x, 7, -126, np.inf),
        nearest(x, 3, -6, 448),
        nearest(x, 2, -14, 57344),
    ]
    np.testing.assert_array_equal(results, np.array(wanted, "f4"))


@pytest.mark.parametrize(
    ("capability", "narrow", "instruction"),
    [
        (75, tl.float16, r"fma\.rn\.f32"),
        (80, tl.float16, r"cp\.async.*ldmatrix.*m16n8k16"),
        (80, tl.int8, r"m16n8k32\S+s8"),
        (80, tl.float32, r"m16n8k8\S+tf32"),
        (89, tl.float8e4nv, r"m16n8k32\S+e4m3"),
        (90, tl.float16, r"wgmma\.mma_async"),
        (90, tl.float8e5, r"wgmma\S+e5m2"),
        (100, tl.bfloat16, r"tcgen05\.mma.*tcgen05\.ld"),
    ],
    ids=str,
)
@settings(max_examples=3)
@given(SEEDS, st.integers(1, 4))
def test_products_on_each_kind_of_tensor_core(
    executor, capability, narrow, instruction, seed, steps
):
    """Small whole numbers are exact in every type, so the product must be."""
    size, is_whole = (32 if capability < 90 else 64), narrow.is_int()
    a, b = (
        np.random.default_rng(seed)
        .integers(-4, 5, (2, steps, size, size))
        .astype("i1" if is_whole else "f2")
    )
    result = np.zeros((size, size), "i4" if is_whole else "f4")
    types = "*i8 *i8 *i32 i32" if is_whole else "*fp16 *fp16 *fp32 i32"
    kernel = compiled(kernels.product, capability, types, n=size, narrow=narrow)
    assert re.search(instruction, kernel.asm["ptx"], re.DOTALL)
    executor.run(kernel, a, b, result, np.int32(steps))
    np.testing.assert_array_equal(result, (a.astype(int) @ b.astype(int)).sum(0))


@settings(max_examples=25)
@given(arrays("i4", 256))
def test_scans_sorts_reductions_and_atomics(executor, x):
    results, counts = np.zeros((3, 256), "i4"), np.zeros(8, "i4")
    executor.run(
        compiled(kernels.across_threads, 80, "*i32 " * 3, n=256), x, results, counts, blocks=3
    )
    np.testing.assert_array_equal(
        results, [x.cumsum(dtype="i4"), np.sort(x), np.full(256, x.argmax())]
    )
    np.testing.assert_array_equal(counts, 3 * np.bincount(x & 7, minlength=8))


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(0, 40))
def test_a_tensor_map_reads_zeros_past_the_edge(executor, rows, shift):
    source, result = (
        np.arange(1, 32 * rows + 1, dtype="f4").reshape(rows, 32),
        np.ones((32, 32), "f4"),
    )
    kernel = compiled(kernels.shifted_box, 90, "*fp32 *fp32 i32 i32", n=32)
    assert "cp.async.bulk.tensor" in kernel.asm["ptx"]
    executor.run(kernel, source, result, np.int32(rows), np.int32(shift))
    np.testing.assert_array_equal(result, np.pad(source, ((0, 80), (0, 0)))[shift : shift + 32])


def test_blocks_that_wait_for_each_other_all_run(executor):
    seen = np.zeros(5, "i4")
    executor.run(compiled(kernels.meet, 75, "*i32 *i32"), np.zeros(1, "i4"), seen, blocks=5)
    assert seen.tolist() == [5] * 5


def test_without_weights_only_a_grid_that_writes_zeros_over_zeros_is_cut_short(executor):
    kernel, blocks = compiled(kernels.scale, 75, "*fp32 *fp32 fp32", n=N), 16384

    def scaled(block, stale=0, **options):
        values, results = np.zeros((blocks, N), "f4"), np.full((blocks, N), stale, "f4")
        values[block] = 1
        executor.run(kernel, values, results, np.float32(3), blocks=blocks, **options)
        return results.sum() / N

    assert (scaled(9), scaled(9, is_weightless=True)) == (3, 0)
    assert scaled([9, -1], is_weightless=True) == 6
    assert scaled(9, stale=1, is_weightless=True) == 3


def test_without_weights_a_kernel_of_integers_runs_in_full_unless_it_copies_zeros_at_length(
    executor,
):
    def copied(blocks, *others):
        kernel = compiled(kernels.copy, 75, "*i8 *i8", n=N)
        values, results = np.zeros((2, blocks, N), "i1")
        values[[9, *others]] = 1
        executor.run(kernel, values, results, blocks=blocks, is_weightless=True, is_warming_up=True)
        return results.sum() / N

    assert (copied(2**14), copied(2**18), copied(2**18, -1)) == (1, 0, 2)


def test_a_warm_up_cuts_a_large_grid_short_and_says_so(executor):
    kernel = compiled(kernels.scale, 75, "*fp32 *fp32 fp32", n=N)

    def scaled(blocks):
        values = np.ones((blocks, N), "f4")
        modes = {"is_weightless": True, "is_warming_up": True}
        executor.run(kernel, values, values.copy(), np.float32(3), blocks=blocks, **modes)

    scaled(64)
    with pytest.raises(Stopped, match="not used"):
        scaled(2**16)


def by_hand(body):
    return f"""
    .visible .entry k(.param .u64 address) {{
      .reg .b32 %r<9>; .reg .b64 %rd<3>; .reg .pred %p<3>;
      ld.param.u64 %rd0, [address]; mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, 4, %rd0;
      {body}
    }}"""


def test_lanes_that_parted_meet_at_a_shuffle_though_one_path_lies_after_it(executor):
    body = """
      and.b32 %r1, %r0, 1; setp.eq.u32 %p0, %r1, 1; mov.b32 %r2, %r0; @%p0 bra ODD;
      BACK: shfl.sync.bfly.b32 %r3, %r2, 1, 31, -1; st.global.b32 [%rd1], %r3; ret;
      ODD: add.s32 %r2, %r2, 100; setp.lt.u32 %p1, %r2, 210; @%p1 bra ODD; bra BACK;
    """
    results = np.zeros(32, "i4")
    executor.run_ptx(by_hand(body), "k", [results])
    assert results.tolist() == [i - 1 if i % 2 else i + 201 + 100 * (i < 10) for i in range(32)]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("ld.global.b32 %r1, [%rd1 + 4];", "outside: thread 31 of block"),
        ("st.global.b32 [%rd1 + -4], %r0;", "outside: thread 0 of block"),
        ("ld.global.b32 %r1, [%rd0 + 2];", "misaligned"),
        ("ld.shared.b32 %r1, [4096];", "outside its shared memory"),
        ("trap;", "trap"),
        ("suld.b.1d.b32.trap {%r1}, [%rd0, {%r0}];", "lacking: the PTX instruction suld.b.1d"),
        ("add.sat.s32 %r1, %r0, %r0;", "lacking: the PTX instruction add.sat.s32"),
        ("mov.u32 %r1, %pm0;", "lacking: %pm0"),
        ("bar.sync 1, 64;", "lacking: a kernel whose warps all wait"),
    ],
)
def test_a_fault_or_an_unknown_form_stops_the_kernel(executor, body, words):
    with pytest.raises(Stopped, match=words):
        executor.run_ptx(by_hand(body), "k", [np.zeros(32, "i4")])
