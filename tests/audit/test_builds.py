"""Wheels with several builds, dispatchers, driver functions and run-time compilers."""

import pytest

from smokehouse.hardware.cuda import driver_for_function
from smokehouse.hardware.systems import System

from fixtures.facts import GENERAL, audit, found, library, nvidia, package, torch, units, vllm
from fixtures.small_stack import CORE_OPS

DISPATCH = """
_USE_FLASH_ATTENTION_3 = True
def fa3_available():
    return {}
"""


@pytest.mark.parametrize(
    ("cuda", "verdict"), [("12.4", "clear"), ("12.5", "clear"), ("12.8", "broken")]
)
def test_the_build_for_torchs_cuda_is_the_one_that_is_judged(cuda, verdict):
    builds = [
        library("bnb/libbnb_cuda124.so", (), (), versions=("GLIBC_2.17",)),
        library("bnb/libbnb_cuda128.so", (), (), versions=("GLIBC_2.99",)),
    ]
    assert audit(package("bnb", "1", *builds), torch(cuda=cuda)).verdict == verdict


@pytest.mark.parametrize(("target", "verdict"), [("sm80", "clear"), ("sm90", "broken")])
def test_the_build_for_the_card_is_the_one_that_is_judged(target, verdict):
    builds = [
        library("kernels/sm80/ops.abi3.so", units=(units(5, 80),)),
        library("kernels/sm90/ops.abi3.so", imports=("_ZN2at4goneEv",), units=(units(5, 90),)),
    ]
    assert audit(package("kernels", "1", *builds), on=target).verdict == verdict


@pytest.mark.parametrize(
    ("test", "target", "verdict"),
    [
        ("torch.cuda.get_device_capability() >= (9, 0)", "sm120", "broken"),
        ("torch.cuda.get_device_capability() >= (9, 0)", "sm90", "clear"),
        ("(8, 0) <= torch.cuda.get_device_capability() <= (9, 0)", "sm120", "clear"),
    ],
)
def test_a_dispatcher_that_picks_kernels_for_another_card(test, target, verdict):
    hopper = units(30, 80, (80, "", 87), (90, "a", 0))
    libraries = [library("xformers/_C.so"), library("xformers/flash_attn_3/_C.so", units=(hopper,))]
    modules = {"xformers": "", "xformers.ops.fmha.dispatch": DISPATCH.format(test)}
    xformers = package("xformers", "1", *libraries, modules=modules)
    assert audit(xformers, on=target, without=["vllm"]).verdict == verdict


@pytest.mark.parametrize(
    ("function", "driver"),
    [("cuGreenCtxDestroy", "550.54.14"), ("cuTensorMapEncodeTiled", "525.60.13"), ("cuInit", None), ("curl_easy_init", None)],
)  # fmt: skip
def test_the_first_driver_with_a_function(function, driver):
    assert driver_for_function(function) == driver


def test_an_extension_that_links_to_a_function_that_the_driver_lacks():
    extension = library("plugin/_C.so", ("libcuda.so.1",), ("cuGreenCtxDestroy",), units=(GENERAL,))
    plugin = package("plugin", "1", extension)
    (finding,) = found(plugin, driver="535.86.10")
    assert finding.startswith("error driver")
    assert "cuGreenCtxDestroy" in finding
    assert found(plugin, driver="550.54.15") == []
    assert audit(plugin).cells[0].oldest_driver == "550.54.14"


def test_a_named_package_for_another_cuda_is_an_error_though_most_of_it_links():
    libraries = [library(f"plugin/{name}.so") for name in ("a", "b")]
    plugin = package(
        "plugin", "1", *libraries, library("plugin/ops.so", ("libcudart.so.11.0",), ())
    )
    (finding,) = found(plugin)
    assert finding.startswith("error library: plugin/ops.so (plugin 1) needs libcudart.so.11.0")
    assert audit(unnamed=[plugin]).verdict == "clear"


@pytest.mark.parametrize(
    ("needed", "severity"), [("libcudart.so.12", "warning"), ("libcudart.so.11.0", "error")]
)
def test_a_wheel_with_no_build_for_torchs_cuda(needed, severity):
    builds = [library(f"bnb/libbnb_cuda{cuda}.so", (needed,), ()) for cuda in ("117", "118")]
    findings = found(package("bnb", "1", *builds, library("bnb/libbnb_cpu.so", (), ())))
    assert findings[0].startswith(
        f"{severity} library: bnb 1 has builds for CUDA 11.7, 11.8, and torch"
    )


def test_pinning_a_dependency_asks_only_that_it_imports():
    user = package("user", "1", modules={"user": ""}, requires=("lib",))
    optional = library("lib/threads.so", imports=("_ZN2at4goneEv",))
    for text, verdict in (("", "clear"), ("from . import threads", "broken")):
        lib = package("lib", "1", optional, modules={"lib": text})
        assert audit(user, lib).verdict == verdict
        assert audit(user, lib, without=["vllm"], listed=True).verdict == verdict


def test_a_broken_bound_alone_only_warns_in_a_listing():
    assert audit(torch("2.1")).verdict == "broken"
    (finding,) = found(torch("2.1"), listed=True)
    assert finding.startswith("warning requirement")


def test_nvrtc_that_is_too_old_for_the_card():
    everywhere = vllm(core={"units": (units(30, 80, 120),)})
    for version, is_too_old in (("12.4.127", True), ("12.8.93", False)):
        nvrtc = nvidia("nvidia-cuda-nvrtc-cu12", version, "libnvrtc.so.12")
        findings = found(everywhere, nvrtc, on="sm120")
        assert any("cannot compile for sm120" in finding for finding in findings) == is_too_old


def test_a_named_package_must_load_with_the_cuda_that_the_pins_install():
    plugin = package("plugin", "1", library("plugin/ops.so", ("libcusparse.so.11",), ()))
    assert audit(plugin, system=System(), without=["vllm"]).verdict == "broken"


def test_one_library_that_does_not_link_is_a_finding_however_many_others_do():
    libraries = [library(f"plugin/{name}.so") for name in "abc"]
    plugin = package("plugin", "1", *libraries, library("plugin/codec.so", ("libavif.so.16",), ()))
    assert [finding.package for finding in audit(plugin).findings] == ["plugin"]


def test_a_symbol_is_missed_however_few_of_its_kind_the_library_exports():
    provider = nvidia("nvidia-rare", "1", "librare.so.1", exports="rareOpen")
    plugin = package("plugin", "1", library("plugin/ops.so", ("librare.so.1",), ("rareClose",)))
    assert audit(plugin, unnamed=[provider]).verdict == "broken"


@pytest.mark.parametrize(("target", "verdict"), [("sm75", "broken"), ("sm80", "clear")])
def test_the_wheel_with_a_named_packages_kernels_needs_code_for_the_target(target, verdict):
    kernels = package(
        "sgl-kernel", "1", library("sgl_kernel/ops.so", units=(units(9, 80, 89, 90),))
    )
    server = package("sglang", "1", modules={"sglang": ""}, requires=("sgl-kernel",))
    assert audit(server, unnamed=[kernels], on=target, without=["vllm"]).verdict == verdict


def test_python_that_does_not_parse_is_an_error():
    assert audit(package("plugin", "1", modules={"plugin": "def f(:"})).verdict == "broken"


def test_a_longer_name_does_not_stand_for_an_op():
    words = "\n".join(op for op in CORE_OPS if op != "_C::rms_norm").replace("::", "\n")
    (finding,) = audit(vllm(core={"words": words})).findings
    assert (finding.rule, finding.severity) == ("op", "error")
