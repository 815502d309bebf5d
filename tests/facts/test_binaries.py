import contextlib
import random
import re
import subprocess
import tracemalloc
import zipfile
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smokehouse.facts.deflate_tail import End
from smokehouse.facts.model import Damaged

from fixtures import small_stack
from fixtures.cuda import TOOLS, listed_by_cuobjdump, listed_by_us
from fixtures.wheels import facts_of, make_wheel

pytestmark = pytest.mark.xdist_group("kernels")  # They are compiled once.
BUILDS = {
    "plain": ["-gencode=arch=compute_75,code=sm_75", "-gencode=arch=compute_80,code=[sm_80,compute_80]", "--no-compress"],
    "a": ["-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"],
    "f": ["-gencode=arch=compute_100f,code=sm_100f"],
    "ptx-only": ["-gencode=arch=compute_86,code=compute_86"],
    "compressed": ["-gencode=arch=compute_120,code=[sm_120,compute_120]", "-Xfatbin=-compress-all", "--compress-mode=size"],
}  # fmt: skip


@pytest.fixture(scope="module")
def kernels(compiler, tmp_path_factory):
    """One library, with a unit for each way of building."""
    folder = tmp_path_factory.mktemp("kernels")
    for number, (name, options) in enumerate(BUILDS.items()):
        (folder / f"{name}.cu").write_text(f"__global__ void k{number}(int *x) {{ *x = 1; }}")
        command = [TOOLS / "nvcc", "-c", "-Xcompiler=-fPIC", *options, f"{name}.cu"]
        subprocess.run(command, cwd=folder, check=True)
    objects = [f"{name}.o" for name in BUILDS]
    subprocess.run(["g++", "-shared", "-o", "kernels.so", *objects], cwd=folder, check=True)
    return folder / "kernels.so"


def library_of(data, folder, package="demo"):
    (library,) = facts_of(make_wheel(folder, "demo", "1", {"demo/k.so": data}), package).libraries
    return library


def test_the_fatbin_reader_agrees_with_cuobjdump(kernels, tmp_path):
    library = library_of(kernels.read_bytes(), tmp_path)
    assert {units.codes for units in library.units} == {
        ((75, "", 0), (80, "", 0), (80, "", 90)),
        ((90, "a", 0), (90, "a", 90)),
        ((100, "f", 0),),
        ((86, "", 90),),
        ((120, "", 0), (120, "", 90)),
    }
    assert listed_by_us(library) == listed_by_cuobjdump(kernels)


def test_the_elf_reader_agrees_with_binutils(compiler, tmp_path):
    (tmp_path / "e.so").write_bytes(small_stack.fa2(on_load="pause()"))
    library = library_of((tmp_path / "e.so").read_bytes(), tmp_path)

    def output(*command):
        return subprocess.check_output([*command, tmp_path / "e.so"], text=True)

    assert set(library.needed) == set(re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d")))
    assert set(library.exports.split()) == set(output("nm", "-Dj", "--defined-only").split())
    assert set(library.versions) == set(re.findall(r"Name: (\S+)", output("readelf", "-V")))
    assert set(library.imports) == {"cuGetErrorString", "_ZN5torch7Library3defEPKcN3c103AbiILi2EEE"}
    assert "varlen_fwd" in library.words.split()


def damaged(data, rng):
    """Cut, or overwritten where the headers and tables are."""
    data = bytearray(data)
    if rng.random() < 0.2:
        return bytes(data[: rng.randrange(len(data))])
    fatbin = max(0, data.find(b"\x50\xed\x55\xba"))
    for _ in range(rng.randint(1, 6)):
        at = rng.choice([0, 0, 600, fatbin, len(data) - 2000]) + rng.randrange(
            rng.choice([64, 2000])
        )
        at = min(max(at, 0), len(data) - 8)
        data[at : at + 4] = rng.choice(
            [b"\xff" * 4, bytes(4), rng.randbytes(4), b"\xff\xff\xff\x7f"]
        )
    return bytes(data)


def test_damage_gives_facts_or_a_clear_error_in_bounded_memory(kernels, tmp_path):
    library = kernels.read_bytes()
    wheel = make_wheel(tmp_path, "demo", "1", {"demo/k.so": library}).read_bytes()
    refusals = set()

    @settings(max_examples=400)
    @given(st.integers(), st.booleans())
    def read(seed, inside):
        rng = random.Random(seed)
        members = {"demo/k.so": damaged(library, rng)}
        try:
            facts_of(make_wheel(tmp_path, "demo", "1", members) if inside else damaged(wheel, rng))
        except Damaged as damage:
            refusals.add(str(damage))

    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        read()
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    for words in ("not a zip", "fatbin", "outside the file", "CRC"):
        assert any(words in refusal for refusal in refusals), words


def test_a_zip_bomb_is_refused_unopened(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.whl", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as bomb:
        bomb.writestr("demo/k.so", bytes(2**27))
    with pytest.raises(Damaged, match="inflates to more than"):
        facts_of(tmp_path / "bomb.whl")


@settings(max_examples=12)
@given(st.integers(), st.sampled_from([1, 6, 9]))
def test_the_end_of_a_stream_is_read_exactly_or_not_at_all(seed, level):
    rng = random.Random(seed)
    words = [rng.randbytes(rng.randint(2, 12)) for _ in range(3000)]
    text = b"".join(rng.choices(words, k=90_000))
    data = text + rng.randbytes(70_000) + text[:100_000]  # Noise is stored, and ends all copying.
    stream = zlib.compress(data, level, wbits=-15)
    with contextlib.closing(End(stream[rng.randrange(1000, 50_000) :], 2**24)) as end:
        assert end.read(5000, 5000) == data[-5000:]
        readings = {n: end.read(n, 2000) for n in range(2000, end.length, 9973)}
    assert None in readings.values()
    assert all(found in (None, data[-n:][:2000]) for n, found in readings.items())


def test_the_release_of_each_ptxas_is_read_from_among_its_machine_code(tmp_path):
    noise = random.Random(0).randbytes(100_000)
    releases = {"ptxas": "12.9", "ptxas-blackwell": "13.3"}
    files = {
        f"triton/backends/nvidia/bin/{name}": noise.join(
            [b"\x7fELF", f"Cuda compilation tools, release {release}, V1".encode(), b""]
        )
        for name, release in releases.items()
    }
    assert facts_of(make_wheel(tmp_path, "triton", "3", files), "triton").build_info == releases
