import re

import pytest

from smokehouse.engines.vllm.backends import BACKENDS, find_backend
from smokehouse.hardware.targets import SPELLINGS, Target, find_product, find_target, nearest_target
from smokehouse.virtual_gpu.cards import card_named, describe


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


@pytest.mark.parametrize(
    ("name", "target", "card"),
    [
        ("A100 80GB PCIe", "sm80", "a100-80gb"),
        ("NVIDIA-A100-PCIE-40GB", "sm80", "a100"),
        ("nvidia.com/gpu.product=NVIDIA-A100-SXM4-80GB-SHARED", "sm80", "a100-80gb"),
        ("cloud.google.com/gke-accelerator: nvidia-h100-mega-80gb", "sm90", "h100"),
        ("nvidia-tesla-t4", "sm75", "t4"),
        ("ml.g5.xlarge", "sm86", "a10g"),
        ("p4de.24xlarge", "sm80", "a100-80gb"),
        ("a2-highgpu-1g", "sm80", "a100"),
        ("Standard_NC24ads_A100_v4", "sm80", "a100-80gb"),
        # These have another memory than any card that is described.
        ("Standard_NC40ads_H100_v5", "sm90", None),
        ("g6f.large", "sm89", None),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "sm80", None),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "sm90", None),
        ("Tesla V100-SXM2-32GB", "sm70", None),
        ("RTX 4090 Laptop GPU", "sm89", None),
        ("RTX 6000D", "sm120", None),
    ],
)
def test_a_card_is_known_as_clouds_and_clusters_name_it(name, target, card):
    assert (str(find_target(name)), str(find_product(name)), card_named(name)) == (
        target,
        target,
        card,
    )


@pytest.mark.parametrize(
    ("name", "suggested"), [("RTX 6000", None), ("a1000", None), ("sm76", None), ("h1000", "h100")]
)
def test_a_suggestion_never_crosses_architectures(name, suggested):
    assert re.findall(r"mean `(.*)`", nearest_target(name)) == ([suggested] if suggested else [])


def test_driver_560_runs_cuda_12_6_and_compiles_the_ptx_of_12_5():
    driver = describe("a100", "560.35.03").driver
    assert (driver.cuda, driver.ptx) == (12060, 85)


@pytest.mark.parametrize(
    ("name", "card"),
    [("NVIDIA GH200 480GB", "gh200"), ("a4x-highgpu-4g", "gb200"), ("DGX Spark", "gb10")],
)
def test_a_card_beside_an_arm_processor_is_described(name, card):
    assert card_named(name) == card
    assert describe(card, "580").attributes["PAGEABLE_MEMORY_ACCESS"] == 1
