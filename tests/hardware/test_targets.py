import pytest

from smokehouse.engines.vllm.backends import BACKENDS, find_backend
from smokehouse.hardware.targets import SPELLINGS, Target, find_target


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *((word, "sm75") for word in ("sm75", "SM_75", "7.5", "t4", "Tesla T4")),
        ("NVIDIA GeForce RTX 5090", "sm120"),
        ("12.0", "sm120"),
        ("l4", "sm89"),
        ("CPU_AVX512", "cpu-avx512"),
    ],
)
def test_spellings(spelling, name):
    assert find_target(spelling) == Target(name)


def test_no_spelling_names_two_targets():
    assert len(set(SPELLINGS)) == len(SPELLINGS)
    assert find_target("sm76") is None


def test_backends_by_our_names_and_vllms():
    assert find_backend("FLASH_ATTN") is find_backend("flash-attn") is BACKENDS["flash-attn"]
    assert not BACKENDS["flash-attn"].runs_on(Target("sm75"))
    assert not BACKENDS["triton"].runs_on(Target("cpu-avx2"))
    assert not BACKENDS["cpu"].runs_on(Target("sm90"))
