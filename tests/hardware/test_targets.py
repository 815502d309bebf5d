import pytest

from smokehouse.engines.vllm.backends import BACKENDS, find_backend
from smokehouse.hardware.targets import SPELLINGS, Target, find_target, nearest_target


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *((word, "sm75") for word in ("sm75", "SM_75", "7.5", "t4", "Tesla T4")),
        ("NVIDIA GeForce RTX 5090", "sm120"),
        *((word, "sm80") for word in ("NVIDIA A100-SXM4-80GB", "A100 80GB PCIe", "A800")),
        *((word, "sm90") for word in ("H20", "NVIDIA H100 80GB HBM3", "NVIDIA GH200 480GB")),
        *((word, "sm89") for word in ("RTX 4090", "NVIDIA RTX 4000 Ada Generation", "L40S")),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm120"),
        ("Quadro RTX 6000", "sm75"),
        ("Tesla V100-SXM2-32GB", "sm70"),
        ("GB10", "sm121"),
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


@pytest.mark.parametrize(
    ("typed", "meant"), [("NVIDIA H1000 80GB", "h100"), ("rtx 4009", "rtx4090")]
)
def test_a_near_miss_is_not_taken_but_named(typed, meant):
    assert (find_target(typed), nearest_target(typed)) == (None, f"did you mean `{meant}`?")
